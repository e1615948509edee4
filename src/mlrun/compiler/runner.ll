; Runs a list of kernels for several steps, on one thread or on a team of them.
;
; A team never waits for a thread that has not begun its share: each kernel is cut into chunks, and a chunk goes to
; whichever thread claims it first. So a busy machine is slower, but does not stall, and the numbers are the same.
; Each field that threads write has a cache line of its own. team.py adds @flush_subnormals and @restore_mode.

%Call = type {ptr, ptr, i64, i64}  ; the kernel, its table, its passes, and whether threads share them
%Line = type {i64, [15 x i64]}
%Team = type {
  i64, i64, i64, ptr, i64, [11 x i64],  ; chunks, session, round, and that round's call and step
  %Line,                                ; the chunks finished in all rounds
  [0 x %Line]                           ; for each chunk, the last round in which it was claimed
}

declare i32 @sched_yield()

; Returns the number of steps taken. It stops after one whose byte in %sound is 0.
define i64 @run(ptr %calls, i64 %count, i64 %steps, ptr %sound, ptr %team) nounwind {
entry:
  %mode = call i32 @flush_subnormals()
  %has_team = icmp ne ptr %team, null
  br label %step_begins
step_begins:
  %step = phi i64 [0, %entry], [%taken, %step_ends]
  br label %call_begins
call_begins:
  %number = phi i64 [0, %step_begins], [%next, %call_ends]
  %call = getelementptr %Call, ptr %calls, i64 %number
  %fields = load %Call, ptr %call
  %shared = extractvalue %Call %fields, 3
  %is_shared = icmp ne i64 %shared, 0
  %together = and i1 %is_shared, %has_team
  br i1 %together, label %in_team, label %alone
in_team:
  call void @lead(ptr %team, ptr %call, i64 %step)
  br label %call_ends
alone:
  call void @chunk(ptr %call, i64 %step, i64 0, i64 1)
  br label %call_ends
call_ends:
  %next = add i64 %number, 1
  %more_calls = icmp ult i64 %next, %count
  br i1 %more_calls, label %call_begins, label %step_ends
step_ends:
  %flag_at = getelementptr i8, ptr %sound, i64 %step
  %flag = load i8, ptr %flag_at
  %is_sound = icmp ne i8 %flag, 0
  %taken = add i64 %step, 1
  %more_steps = icmp ult i64 %taken, %steps
  %goes_on = and i1 %is_sound, %more_steps
  br i1 %goes_on, label %step_begins, label %done
done:
  call void @restore_mode(i32 %mode)
  ret i64 %taken
}

; What every other thread of the team runs, until the host changes the session.
define void @help(ptr %team, i64 %session, i64 %first) nounwind {
entry:
  %mode = call i32 @flush_subnormals()
  %session_at = getelementptr %Team, ptr %team, i64 0, i32 1
  %round_at = getelementptr %Team, ptr %team, i64 0, i32 2
  br label %look
look:
  %seen = phi i64 [0, %entry], [%round, %work], [%seen, %wait]
  %spins = phi i64 [0, %entry], [0, %work], [%spun, %wait]
  %now = load atomic i64, ptr %session_at acquire, align 8
  %is_over = icmp ne i64 %now, %session
  br i1 %is_over, label %done, label %check
check:
  %round = load atomic i64, ptr %round_at acquire, align 8
  %is_new = icmp ne i64 %round, %seen
  br i1 %is_new, label %work, label %wait
work:
  call void @claim(ptr %team, i64 %round, i64 %first)
  br label %look
wait:
  %spun = call i64 @spin(i64 %spins)
  br label %look
done:
  call void @restore_mode(i32 %mode)
  ret void
}

; Offers one call to the team, joins in, and waits for the chunks that others have claimed.
define internal void @lead(ptr %team, ptr %call, i64 %step) nounwind {
entry:
  %round_at = getelementptr %Team, ptr %team, i64 0, i32 2
  %call_at = getelementptr %Team, ptr %team, i64 0, i32 3
  %step_at = getelementptr %Team, ptr %team, i64 0, i32 4
  %finished_at = getelementptr %Team, ptr %team, i64 0, i32 6
  %chunks = load i64, ptr %team
  %before = load atomic i64, ptr %round_at monotonic, align 8
  %round = add i64 %before, 1
  %all = mul i64 %round, %chunks
  store ptr %call, ptr %call_at
  store i64 %step, ptr %step_at
  store atomic i64 %round, ptr %round_at release, align 8
  call void @claim(ptr %team, i64 %round, i64 0)
  br label %look
look:
  %spins = phi i64 [0, %entry], [%spun, %wait]
  %finished = load atomic i64, ptr %finished_at acquire, align 8
  %is_done = icmp eq i64 %finished, %all
  br i1 %is_done, label %done, label %wait
wait:
  %spun = call i64 @spin(i64 %spins)
  br label %look
done:
  ret void
}

; Runs each chunk of this round that is still free, from %first on, so that a thread tends to get the same rows.
; A round cannot end while one of its chunks is held, so its call is read only after a claim.
define internal void @claim(ptr %team, i64 %round, i64 %first) nounwind {
entry:
  %call_at = getelementptr %Team, ptr %team, i64 0, i32 3
  %step_at = getelementptr %Team, ptr %team, i64 0, i32 4
  %finished_at = getelementptr %Team, ptr %team, i64 0, i32 6
  %chunks = load i64, ptr %team
  br label %look
look:
  %tried = phi i64 [0, %entry], [%next, %go_on]
  %onward = add i64 %first, %tried
  %number = urem i64 %onward, %chunks
  %claim_at = getelementptr %Team, ptr %team, i64 0, i32 7, i64 %number
  %last = load atomic i64, ptr %claim_at monotonic, align 8
  %seems_free = icmp ult i64 %last, %round
  br i1 %seems_free, label %try, label %go_on
try:
  %swap = cmpxchg ptr %claim_at, i64 %last, i64 %round acq_rel monotonic
  %is_ours = extractvalue {i64, i1} %swap, 1
  br i1 %is_ours, label %work, label %go_on
work:
  %call = load ptr, ptr %call_at
  %step = load i64, ptr %step_at
  call void @chunk(ptr %call, i64 %step, i64 %number, i64 %chunks)
  %finished = atomicrmw add ptr %finished_at, i64 1 release
  br label %go_on
go_on:
  %next = add i64 %tried, 1
  %more = icmp ult i64 %next, %chunks
  br i1 %more, label %look, label %done
done:
  ret void
}

; Runs one of %chunks equal parts of a call's passes.
define internal void @chunk(ptr %call, i64 %step, i64 %number, i64 %chunks) nounwind {
entry:
  %fields = load %Call, ptr %call
  %kernel = extractvalue %Call %fields, 0
  %table = extractvalue %Call %fields, 1
  %passes = extractvalue %Call %fields, 2
  %from = mul i64 %passes, %number
  %to = add i64 %from, %passes
  %begin = udiv i64 %from, %chunks
  %end = udiv i64 %to, %chunks
  %is_empty = icmp eq i64 %begin, %end
  br i1 %is_empty, label %done, label %work
work:
  call void %kernel(ptr %table, i64 %step, i64 %begin, i64 %end)
  br label %done
done:
  ret void
}

; Counts a look that found nothing, and now and then gives the core to whoever else wants it.
define internal i64 @spin(i64 %spins) nounwind {
entry:
  %spun = add i64 %spins, 1
  %part = and i64 %spun, 1023
  %is_due = icmp eq i64 %part, 0
  br i1 %is_due, label %yield, label %done
yield:
  %status = call i32 @sched_yield()
  br label %done
done:
  ret i64 %spun
}
