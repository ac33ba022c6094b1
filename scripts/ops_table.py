"""Prints docs/ops.md from the table of translations."""

from collections import defaultdict

from fuser_dist.frontend.translations import TRANSLATIONS

PAGE = """\
# Ops

`python scripts/ops_table.py > docs/ops.md` writes this page.

These ATen ops are translated, with their in-place and `out=` forms and their gradients, and so is
whatever torch decomposes into them. They shard by their factor rules and fuse with their
neighbours. ATen evaluates any other op, as it does arithmetic on complex and 8-bit floating types,
and `explain` says so. Pointwise ops, scans, sorts, `topk`, `cdist`, convolutions, pooling and
upsampling then work on tiles along their batch dimensions. The rest get whole operands, and
backward runs them again.

A convolution is cuDNN's, and kernels add its bias. In half types and in TF32, images keep their
channels last from one 2D convolution to the next, unless all are pointwise or one has groups of
several channels. Results still lie as in eager. Two kinds are matrix products, whose pixels can be
sharded too: one that only mixes the channels of a single image, and one that embeds patches.
ATen's pooling and upsampling keep channels last.

`cumsum` is generated, but for one row of over 32,768 elements. A batch of 4,096 or more products
that each take up to 64 multiplications is elementwise work.

`grouped_mm` runs as one ATen product for each group, after reading the offsets on the host. Its
groups, rows, columns and sum can each be sharded. With sharded groups, as in expert parallelism,
the ranks' results are summed.

Attention that is written out is recognised: a product, constant scales, added biases, masks that
fill with -inf, a softmax and a product. Its logits are then never stored, unless its heads are
wider than 256.

`unfold` is translated only where it takes a band of a mask that is made from constants. That mask
is then never formed. `view_as_real` of a complex product, as in a rotary embedding, is computed in
real numbers. Casts from and to `float8_e4m3fn` and `float8_e5m2` fuse, though not into a kernel
that multiplies by a weight.

Average pooling is translated where its windows cover the image once, `adaptive_max_pool2d` for a
whole image, and `upsample_nearest2d` by whole factors. With no mesh, so is pooling with windows of
up to 3 x 3, and for contiguous images max pooling of up to 49 pixels, `F.unfold`, nearest, linear
and bilinear interpolation, and pads that reflect or replicate. ATen keeps a nearest interpolation
in which its rounding picks another pixel than exact arithmetic would.

| Kind | Ops |
|---|---|
{rows}

## What shares a kernel

- A reshape or a slice joins the elementwise ops and reductions on both sides of it, unless no loops
  run along both shapes, as from `[6, 4]` to `[4, 6]`, or the slice picks among a norm's rows.
- A concatenation, `stack`, `roll` or pad of up to 8 parts joins the work that reads it. A part that
  has a reduction of its own is stored first.
- On one device, a `roll` also joins the merge of windows before it, and without gradients a norm
  before it. A large batch that is padded and reshaped into rows of another length, as in a relative
  shift, is read through a lookup.
- A lookup joins the work that reads it. The elementwise work that makes its table is done on the
  items instead, unless they are far more than its entries.
- With no collective in a program, work of one shape of up to 2^19 elements shares a launch.
- A `cumsum` joins elementwise work, and reductions along the same dimension.
- A norm's backward includes the sums for its weight and bias, which are added in a fixed order,
  unless the rows are transposed or do not fit in registers.
- A costly value that is broadcast, such as a table of cosines or of relative positions, is stored
  first.
- In a sum of products that no other kernel reads, cuBLAS adds each to the last in place.
- cuBLAS adds a bias to its product. In half types with widths that are multiples of 8 it applies
  the tanh form of GELU too, however that is spelled, unless backward needs the sum. It has no
  epilogue for other activations that gives PyTorch's values.

A kernel that multiplies by a weight takes no reshape, slice or concatenation.

Rows of an odd length move in vectors from 512 elements on, if all the tensors that run along them
have the same strides. A norm's weight does not, so such a norm moves an element at a time.
In elementwise work, vectors run across the ends of shorter ones, such as a point's coordinates,
unless the work looks something up or a large operand has gaps between its rows.

`fuser-dist bench --wide --count` prints the launches and bytes of the programs of the wide
benchmark, and needs no GPU.

## Digits

A value of a half type is held in float32 within a kernel, and rounded where it is stored, cast or
compared. Where only half types follow, an exponential, a logarithm, `sin`, `cos`, `sigmoid`, `tanh`
and `erf` are computed to 16 bits, and a quotient to its last bit or nearly. They may flush a result
below 2^-126. They keep all digits if they reach a float32 result, a rounding to whole numbers, a
remainder, the angle of a sine or its like, or a comparison of float32. `FUSER_DUMP=sharding` marks
the former as `[quick]`.

Two kernels that compute one value may round it differently. That is prevented where it would lose a
gradient or change a choice:

- A value that is compared with its own maximum or minimum, as in `argmax` and the gradient of
  `amax`, is computed once. Backward reads it from memory.
- The half values behind the logits of a softmax are rounded at each step, as in eager, if its rows
  are sharded or have over 1,024 elements.

## Updates in place

A kernel stores an argument's new contents straight into it, if they are elementwise work or a
scatter, take no part in a gradient, and nothing reads the old ones later. So an optimizer's step
takes no memory, `cache[:, positions] = keys` writes only those entries, and a batch norm's running
statistics take no copies. Any other update, such as that of a slice, computes the whole tensor
apart and copies it back.

## Indexing

- Negative indices follow torch. An index out of range is an error, never a stray access.
- A lookup in a table that is sharded on the indexed axis sends only its result.
- An assignment scatter is a plain store of any dtype. With duplicate indices one whole candidate
  wins.
- Only reducing scatters use atomics, and not under `torch.use_deterministic_algorithms`. On one
  rank, a sum with 4,096 items or more for each entry of a small table goes through copies of it. A
  sum of whole rows into a large table, of about as many rows as it has or fewer, adds only the
  repeated ones by atomics.
- Indexing by a boolean mask is a graph break, at which only the mask is gathered."""

kinds: dict[str, set[str]] = defaultdict(set)
for name, translation in TRANSLATIONS.items():
    function = getattr(translation.function, "func", translation.function)
    if "::" not in name:
        kinds[function.__module__.rpartition(".")[2]].add(name.partition(".")[0])
rows = (
    f"| {kind} | {', '.join(f'`{name}`' for name in sorted(names))} |"
    for kind, names in sorted(kinds.items())
)
print(PAGE.format(rows="\n".join(rows)))
