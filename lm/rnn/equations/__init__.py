"""A cell's equations as data, and what is made from them.

`tracing` records a Python function as `Equations`, in the `operations` of a fixed list. `gradients` derives their
backward pass, and `source` writes both passes as C++. `storage` saves and checks them.
"""
