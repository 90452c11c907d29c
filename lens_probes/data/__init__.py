"""Examples and their tokens.

`tasks.load_task` is the way in. It takes a task from `named/`, or has `files/` read a table, whose
columns get roles (`columns`) and whose rows become examples (`rows`). `tokens.Encoder` then turns
an example into what the model is fed.
"""
