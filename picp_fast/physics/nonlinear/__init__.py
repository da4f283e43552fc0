"""Error estimates for any equation: marching in time, and Newton-Krylov steps for a steady one.

Everything here works on each sample by itself, and gives no gradients.
"""
