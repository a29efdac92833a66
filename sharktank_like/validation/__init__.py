"""Shows that compiled code computes what eager torch does.

With fp8 activations a last-bit difference flips a rounding, and flips cascade, so comparing logits
alone would need a tolerance that hides real faults. Instead eager is fed the compiled code's own
intermediate results, one step at a time, and has to agree tightly on the next.
"""
