"""Runs an unchanged JAX script in a child process, as if on a TPU slice, and keeps what it jits.

    capture.py      the parent's side, and the only module here that imports no JAX
    runner.py       the child's side: runs the script, and decides when to stop it
    disguise.py     CPU devices that describe themselves as the target's
    topologies.py   the same devices, for a script that asks libtpu for a slice
    recorder.py     stands between JAX and the execution of each computation
    placeholder.py  arrays with no data
    shardings.py    how the results of a computation that never ran would be sharded
    weight.py       how much work a computation is

These modules patch JAX's internals for good, so none may be used in the caller's own process.
"""
