"""Sines on the GPU's special-function unit. ``tl.sin`` is a library routine of some forty instructions."""

import triton
import triton.language as tl

# The interpreter has no inline assembly, and no arithmetic in bfloat16.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
TURN = tl.constexpr(6.283185307179586)


@triton.jit
def sin(z: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.sin(z)
    else:
        return tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=r,r", [z], tl.float32, True, 1)


@triton.jit
def cos(z: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.cos(z)
    else:
        return tl.inline_asm_elementwise("cos.approx.ftz.f32 $0, $1;", "=r,r", [z], tl.float32, True, 1)


@triton.jit
def fraction_of_turn(z: tl.tensor) -> tl.tensor:
    """The angle in turns, from −½ to ½."""
    turns = z * (1 / TURN)
    return turns - tl.floor(turns + 0.5)
