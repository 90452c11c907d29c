"""Examples and their tokens.

`tasks.load_task` is the way in. It takes a task from `named/`, or has `files/` read a table, whose
columns get roles (`columns`, `roles`) and whose rows become examples (`rows`). `doubts` warns of
what looks misread. `tokens.Encoder` then turns an example into what the model is fed, and `preview`
shows that.
"""
