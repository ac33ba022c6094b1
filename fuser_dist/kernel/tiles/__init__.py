"""What kernels on the tensor cores are made of. It knows no scheduler.

box       the unit of shared memory, and its swizzle
layout    which lane and register hold an element
lanes     a thread's place in a box, and moving its fragments in and out
mma       products of boxes and panels of registers, by `warpgroup_mma` or `warp_mma`
ring      mbarriers between a producer's TMA and its consumers
copier    boxes in and out of global memory, where there is no TMA
sheet     a matrix of any size in shared memory, and its loads
strips    a warp's matrices of any size in registers, and their products with sheets
warpgroup the same products by wgmma
"""
