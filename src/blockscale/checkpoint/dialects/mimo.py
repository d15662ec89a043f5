"""MiMo-V2's FP8 `qkv_proj`, which holds the queries, keys and values of one rank after another.

Loaders undo that order only for FP8, so the weight is read as `q_proj`, `k_proj` and `v_proj`.
"""

from .base import Json, Unsupported


class MimoRanks:
    """The `Ranks` of a model with this config."""

    def __init__(self, config: Json) -> None:
        self.count: int = config["num_key_value_heads"]
        #: A rank's rows of q, k and v, under full attention and under a sliding window.
        self._rows: set[tuple[int, int, int]] = set()
        for kind in ("", "swa_"):
            if size := config.get(f"{kind}head_dim"):
                heads = config[f"{kind}num_attention_heads"], config[f"{kind}num_key_value_heads"]
                q, kv = (count // self.count for count in heads)
                value_size = config.get(f"{kind}v_head_dim") or size
                self._rows.add((q * size, kv * size, kv * value_size))

    def holds(self, weight: str) -> bool:
        return weight.endswith(".qkv_proj.weight")

    def rows(self, weight: str, total: int) -> dict[str, int]:
        """The weights within this one, and how many of a rank's rows each has."""
        found = [rows for rows in self._rows if sum(rows) * self.count == total]
        if len(found) != 1:
            raise Unsupported(
                f"{total} rows in {weight!r}, which the config's heads do not explain"
            )
        parent = weight.removesuffix("qkv_proj.weight")
        return {f"{parent}{x}_proj.weight": rows for x, rows in zip("qkv", found[0], strict=True)}
