# AdamW that needs no decay of the rate. An average of its steps is scored and exported.
name: schedule_free
