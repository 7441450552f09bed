"""What the tests of FP8 gradients share."""

# The relative error in norm of a GEMM's gradients, for each expert, and of a whole layer's.
GEMM, LAYER = 6e-2, 1.2e-1
# One rounding to FP8 costs 2.6e-2, so an error below this would show a GEMM in 16 bits.
MIN_ERROR = 2e-2
