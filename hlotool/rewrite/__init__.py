"""The kit that every pass is written with."""
