# bfloat16 where the hardware has it, and float32 elsewhere.
precision: auto
