"""The options that several built-in ops share."""

from typing import Annotated, Any

from jaxcube.golden._arguments import Bounds
from jaxcube.golden.declaring._op import Option
from jaxcube.golden.writing._case import Chip

Dtype = Annotated[Any, Option("Of the inputs, in any usual spelling: float16, fp16, half.")]
Range = Annotated[Bounds | None, Option("Bounds of the random inputs.", "LOW,HIGH")]
Soc = Annotated[Chip, Option("A chip such as 910B2, or its .ini file; by default one with the op.")]
FullScale = Annotated[
    bool, Option("Use all of the scale, as the vector core does; the cube keeps 10 mantissa bits.")
]
M = Annotated[int, Option("Rows of the result.", aliases=("-m",))]
N = Annotated[int, Option("Columns of the result.", aliases=("-n",))]
K = Annotated[int, Option("Length of each sum.", aliases=("-k",))]
TransposeA = Annotated[bool, Option("A is stored as K x M.", aliases=("--trans-a",))]
TransposeB = Annotated[bool, Option("B is stored as N x K.", aliases=("--trans-b",))]
