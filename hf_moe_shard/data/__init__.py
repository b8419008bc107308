"""From any source to tokens and labels, in three steps that can be used apart.

`sources` finds and reads rows, `examples` gives each the one form, and `tokens` encodes it. `prepared` runs the three
on all cores and keeps the result on disk. Nothing is imported here, as `chat` needs `template` without `datasets`.
"""
