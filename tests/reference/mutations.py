"""Deliberate FP8 bugs that a back end could have, to show that compare.py detects them."""

from collections.abc import Sequence

from quantising import BLOCK, Rules, compute_scale, round_to_e4m3
from torch import Tensor


class TransposedGrid(Rules):
    def broadcast_block_scales(self, grid: Tensor, rows: int, cols: int) -> Tensor:
        return super().broadcast_block_scales(grid.reshape(grid.shape[::-1]).T, rows, cols)


class ShiftedGrid(Rules):
    """Each block's first 8 rows have the scale of the block above."""

    def broadcast_block_scales(self, grid: Tensor, rows: int, cols: int) -> Tensor:
        return super().broadcast_block_scales(grid, rows, cols).roll(BLOCK // 16, 0)


class ShiftedRows(Rules):
    def broadcast_row_scales(self, scales: Tensor) -> Tensor:
        return super().broadcast_row_scales(scales).roll(1, 0)


class ListIgnored(Rules):
    def is_listed(self, module: str, unquantised: Sequence[str]) -> bool:
        return False


class UnquantisedWeights(Rules):
    def round_weights(self, weights: Tensor) -> Tensor:
        return weights


class UnquantisedInputs(Rules):
    def round_inputs(self, inputs: Tensor) -> Tensor:
        return inputs


class PerTokenScale(Rules):
    """One scale for all of a token's inputs."""

    def round_inputs(self, inputs: Tensor) -> Tensor:
        return round_to_e4m3(inputs / compute_scale(inputs)) * compute_scale(inputs)


class UnquantisedCache(Rules):
    def round_cache(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return keys, values


class SwappedScales(Rules):
    def round_cache(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        (quantized_keys, key_scales), (quantized_values, value_scales) = map(
            self.encode_heads, (keys, values)
        )
        return quantized_keys * value_scales, quantized_values * key_scales


class NeighboursScale(Rules):
    """A cached token has the scales of the one before it."""

    def encode_heads(self, heads: Tensor) -> tuple[Tensor, Tensor]:
        quantized, scales = super().encode_heads(heads)
        return quantized, scales.roll(1, -2)
