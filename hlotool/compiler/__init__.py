"""The prediction of what the TPU compiler makes of a module. It may assume, and says what it assumed."""
