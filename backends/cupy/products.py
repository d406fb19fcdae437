"""Small and medium matrix products as CUDA C, with any strides and with what was fused to them.

At these sizes a launch costs about as much as the arithmetic, so one kernel beats cuBLAS followed by another.
"""

from __future__ import annotations

import math

from ..lowering import Instruction, Kernel
from .expressions import C_TYPES
from .writer import BLOCK, MERGE, PARTS, STAGE, Pass, Writer

_TINY = 4096  # multiplications in one matrix
_STRIP = 8 * BLOCK  # the elements of each operand that a block holds at a time
_TILES_WANTED = {64: 256, 32: 96, 16: 0}  # larger tiles read less, but there must be enough of them to fill the GPU
_BLOCKS_WANTED, _MOST_STRIPS = 256, 12  # with fewer tiles and more strips, several blocks share a tile's terms

TILES = f"""
template <class T> struct alignas(16) Four {{ T at[4]; }};

// A thread's share of one operand of a tile: eight terms of one of its lines at a time. The rest of the tile is zero.
template <class T, int SIDE> struct Strip {{
    static constexpr int APART = {BLOCK} / SIDE;
    const T* next;
    i64 step;
    int line, term;
    bool inside;
    T held[8];

    __device__ Strip(const T* start, i64 lines, i64 line_stride, i64 term_stride) {{
        const int me = threadIdx.x;  // neighbouring threads read neighbours in memory
        line = term_stride == 1 ? me / APART : me % SIDE, term = term_stride == 1 ? me % APART : me / SIDE;
        inside = line < lines, next = start + line * line_stride + term * term_stride, step = APART * term_stride;
    }}
    __device__ void fetch(int left) {{
        for (int i = 0; i < 8; ++i, next += step) held[i] = inside && term + i * APART < left ? *next : 0;
    }}
    __device__ void put(T* shared) {{
        for (int i = 0; i < 8; ++i) shared[(term + i * APART) * (SIDE + 4) + line] = held[i];
    }}
}};

// Each thread of a team computes 4 x 4 results. The teams of a block take the terms in turn.
template <class T, int SIDE> struct Tile {{
    static constexpr int DEPTH = {_STRIP} / SIDE, PITCH = SIDE / 4 + 1, TEAM = SIDE * SIDE / 16, TEAMS = {BLOCK} / TEAM;
    Four<T> shared[2 * DEPTH * PITCH];

    __device__ void multiply(Strip<T, SIDE> a, Strip<T, SIDE> b, int terms) {{
        const int me = threadIdx.x, team = me / TEAM, row = me % TEAM / (SIDE / 4), column = me % (SIDE / 4);
        Four<T> sums[4] = {{}}, *const left = shared, *const right = shared + DEPTH * PITCH;
        a.fetch(terms), b.fetch(terms);
        for (; terms > 0; terms -= DEPTH) {{
            a.put(left->at), b.put(right->at);
            __syncthreads();
            a.fetch(terms - DEPTH), b.fetch(terms - DEPTH);  // these arrive during the arithmetic
            const int held = terms < DEPTH ? terms : DEPTH;
            #pragma unroll 4
            for (int k = team; k < held; k += TEAMS) {{
                const Four<T> x = left[k * PITCH + row], y = right[k * PITCH + column];
                for (int i = 0; i < 4; ++i)
                    for (int j = 0; j < 4; ++j) sums[i].at[j] = fma(x.at[i], y.at[j], sums[i].at[j]);
            }}
            __syncthreads();
        }}
        for (int i = 0; i < 4; ++i) shared[(team * SIDE + 4 * row + i) * (SIDE / 4) + column] = sums[i];
        __syncthreads();
    }}
    __device__ T result(int place) {{
        T total = 0;
        for (int team = 0; team < TEAMS; ++team) total += ((T*)shared)[team * SIDE * SIDE + place];
        return total;
    }}
}};
"""


def is_tiny(kernel: Kernel) -> bool:
    """Whether most of a tile would be idle."""
    return math.prod(kernel.shape[-2:] + kernel.reduced) <= _TINY


def as_sum(kernel: Kernel) -> Kernel:
    dtype = kernel.accesses[0].dtype
    factors = [Instruction("load", dtype, (), access) for access in (0, 1)]
    return kernel._replace(root="sum", prologue=(*factors, Instruction("multiply", dtype, (0, 1))))


def _tiles(kernel: Kernel, side: int) -> tuple[int, int, int]:
    """How many matrices there are, and the tiles down and across each."""
    *batch, rows, columns = kernel.shape
    return math.prod(batch), -(-rows // side), -(-columns // side)


def _tile_side(kernel: Kernel) -> int:
    fitting = [side for side in _TILES_WANTED if side < 2 * min(kernel.shape[-2:])]
    return next((side for side in fitting if math.prod(_tiles(kernel, side)) >= _TILES_WANTED[side]), 16)


def _strip(writer: Writer, access: int, axis: int, first: str) -> str:
    """The arguments of a `Strip` of an operand whose lines lie along `axis`, from line `first` on."""
    kernel = writer.kernel
    strides = kernel.accesses[access].strides
    line, term = writer.word(strides[axis]), writer.word(strides[-1])
    batch = "".join(f" + i{i} * {writer.word(strides[i])}" for i in writer.kept[:-2])
    start = f"{writer.pointer(access)}{batch} + {first} * {line} + first_term * {term}"
    return f"{{{start}, {writer.word(kernel.shape[axis])} - {first}, {line}, {term}}}"


def tiled_product(writer: Writer) -> list[Pass]:
    kernel, side = writer.kernel, _tile_side(writer.kernel)
    (*_, rows, columns), (terms,), dtype = kernel.shape, kernel.reduced, kernel.accesses[0].dtype
    (matrices, down, across), kind, (row, column) = _tiles(kernel, side), C_TYPES[dtype], writer.kept[-2:]
    tiles, depth = matrices * down * across, _STRIP // side
    strips = -(-terms // depth)
    share = -(-strips // max(1, min(_BLOCKS_WANTED // tiles, strips // 2))) if strips > _MOST_STRIPS else strips
    parts = -(-strips // share)

    writer.add(
        f"__shared__ Tile<{kind}, {side}> tile;",
        f"const u32 down = {writer.word(down)}, across = {writer.word(across)}, matrix = blockIdx.x / across / down;",
        f"const i64 top = (i64)(blockIdx.x / across % down) * {side}, left = (i64)(blockIdx.x % across) * {side};",
        f"const i64 share = {writer.word(share * depth)}, first_term = blockIdx.y * share;",
        f"const i64 terms = {writer.word(terms)} - first_term;",
    )
    writer.locate("matrix", writer.kept[:-2])
    strips_of_both = f"{_strip(writer, 0, row, 'top')}, {_strip(writer, 1, column, 'left')}"
    writer.add(
        f"if (w.at[{STAGE}] != {MERGE}) tile.multiply({strips_of_both}, terms < share ? terms : share);",
        "#pragma unroll 1",
        f"for (int place = threadIdx.x; place < {side * side}; place += {BLOCK}) {{",
        f"const i64 i{row} = top + place / {side}, i{column} = left + place % {side};",
        f"const i64 rows = {writer.word(rows)}, columns = {writer.word(columns)};",
        f"if (i{row} >= rows || i{column} >= columns) continue;",
        f"const i64 position = (matrix * rows + i{row}) * columns + i{column};",
        f"{kind} total = w.at[{STAGE}] == {MERGE} ? 0 : tile.result(place);",
        f"if (w.at[{STAGE}]) {{",
        f"{kind}* const parts = {writer.scratch(kind)} + (i64)blockIdx.x * {side * side} + place;",
        f"const i64 apart = (i64)gridDim.x * {side * side};",
        f"if (w.at[{STAGE}] == {PARTS}) {{ parts[blockIdx.y * apart] = total; continue; }}",
        f"for (int part = 0; part < (int){writer.word(parts)}; ++part) total += parts[part * apart];",
        "}",
    )
    writer.run(kernel.body)
    writer.add("}")
    if parts == 1:
        return [Pass((tiles,), (BLOCK,))]
    writer.scratch_size = parts * tiles * side * side * dtype.itemsize
    return [Pass((tiles, parts), (BLOCK,), PARTS), Pass((tiles,), (BLOCK,), MERGE)]
