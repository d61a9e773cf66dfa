"""The layers that vLLM and SGLang run as one, with one global scale and one input scale."""

from collections import defaultdict
from collections.abc import Iterable

# From the packed_modules_mapping and the weight loaders of vLLM 0.36's models. Each row has the
# names that are fused wherever they are siblings, then those that only some models add.
_FAMILIES = (
    ("q_proj k_proj v_proj", "b_proj f_a_proj g_a_proj g_proj output_gate_proj"),
    ("q_a_proj kv_a_proj_with_mqa", "g_proj"),
    ("gate_proj up_proj", "dense_h_to_4h"),
    ("w1 w3", ""),
    ("fc1 fc3", ""),
    ("query key value", ""),
    ("in_proj_qkv in_proj_z", ""),
    ("in_proj_a in_proj_b", ""),
    ("wq wk wv", "weights_proj"),
    ("wq_a wkv wgate", ""),
    ("wq_du wk_dv wv_dv wr_du", "attn_sink_proj gate_attn"),
    ("linear_q linear_k linear_v", ""),
    ("query_net key_net value_net", ""),
    ("", "q k v"),
    ("", "key_proj value_proj"),
    ("", "key_gate_projection key_value_projection"),
    ("", "input_mix_weight_down block_inject_weight"),
)
_ALWAYS = [set(always.split()) for always, _ in _FAMILIES]
_EVER = [set(f"{always} {sometimes}".split()) for always, sometimes in _FAMILIES]


def fused_sets(names: Iterable[str], model_types: Iterable[str] | None = None) -> list[list[str]]:
    """Divides layers, by their names in a checkpoint, into sets. Most other layers are alone.

    With `model_types`, these are the sets of that model. Without, they are those of any model.
    """
    siblings = defaultdict(list)
    for name in names:
        parent, dot, leaf = name.rpartition(".")
        siblings[parent + dot].append(leaf)
    found: list[list[str]] = []
    for prefix, leaves in siblings.items():
        set_of = {leaf: {leaf} for leaf in leaves}
        for family in _EVER if model_types is None else _ALWAYS:
            joined = {other for leaf in family if leaf in set_of for other in set_of[leaf]}
            set_of |= dict.fromkeys(joined, joined)
        ordered = (tuple(prefix + n for n in leaves if n in set_of[leaf]) for leaf in leaves)
        found += map(list, dict.fromkeys(ordered))
    return found
