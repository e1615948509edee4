"""Plants a fault in each Python process that has this folder on its path and FAULT in its environment.

FAULT is "WHO WHAT NUMBER". A process whose command line holds WHO counts its changes to files under runs/, and just
before change NUMBER the first to get there is sent the signal WHAT. If WHAT is "full", the disk is full for
each from that change on. A worker that a sweep has forked counts as one that it has started afresh.
"""

import errno
import os
import signal
import sys

command_line = list(sys.orig_argv)


def plant(who, what, left):
    if who not in command_line or (what != "full" and os.path.exists(os.environ["FAULT_MET"])):
        return

    def watch(event, arguments):
        nonlocal left
        if who not in command_line:
            return
        creates = event == "os.mkdir" or (event == "open" and arguments[2] & os.O_CREAT)
        if (creates or event in ("os.rename", "os.link", "os.remove")) and "runs/" in str(arguments[0]):
            left -= 1
            if left == -1:
                os.close(os.open(os.environ["FAULT_MET"], os.O_CREAT))
                if what != "full":
                    os.kill(os.getpid(), signal.Signals[f"SIG{what.upper()}"])
            takes_room = event == "os.link" or (creates and not os.path.exists(arguments[0]))
            if left < 0 and what == "full" and takes_room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(arguments[0]))

    sys.addaudithook(watch)


def become_worker():
    if "sweep" in command_line:
        command_line[:] = ["mlrun.sweep.local.worker"]
        plant(who, what, int(number))


if "FAULT" in os.environ:
    who, what, number = os.environ["FAULT"].split()
    plant(who, what, int(number))
    os.register_at_fork(after_in_child=become_worker)
