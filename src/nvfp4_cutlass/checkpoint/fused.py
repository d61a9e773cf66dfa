"""Lists the layers that vLLM and SGLang run as one, with one global scale and one input scale."""

import re
from collections import defaultdict
from collections.abc import Iterable

# These come from the packed_modules_mapping and the weight loaders of vLLM 0.36 and SGLang 1.0.
_QKV, _LATENT = "q_proj k_proj v_proj", "q_a_proj kv_a_proj_with_mqa"
# Layers with these names are fused wherever they are siblings.
_ALWAYS = (
    f"{_QKV} index_q_proj index_k_proj index_v_proj",
    f"{_QKV} sparse_indexer_q sparse_indexer_k sparse_indexer_z",
    _LATENT,
    "gate_proj up_proj",
    "w1 w3",
    "fc1 fc3",
    "c_fc_0 c_fc_1",
    "query key value",
    "in_proj_qkv in_proj_z",
    "in_proj_a in_proj_b",
    "wq wk wv",
    "wq_a wkv wgate",
    "wq_du wk_dv wv_dv wr_du attn_sink_proj gate_attn",
    "linear_q linear_k linear_v",
    "linear_q_down_proj linear_kv_proj",
    "query_net key_net value_net",
)
# Only some models fuse these. Each has a pattern for the types of those that transformers knows.
_SOMETIMES = {
    f"{_QKV} gate_proj output_gate_proj o_gate_proj": "muse_spark.*|beam",
    f"{_QKV} b_proj f_a_proj g_a_proj": "kimi_linear|glm5_next.*",
    f"{_QKV} g_proj": "olmo_hybrid",
    f"{_QKV} a_proj f_proj": None,
    f"{_LATENT} g_proj": "dots3_note.*",
    "key_proj value_proj": "qwen4.*",
    "gate_proj dense_h_to_4h": None,
    "wk weights_proj": None,
    "q k v": None,
    "key_gate_projection key_value_projection": None,
    "input_mix_weight_down block_inject_weight": None,
}


def fused_sets(names: Iterable[str], model_types: Iterable[str] | None = None) -> list[list[str]]:
    """Divides layers, by their names in a checkpoint, into sets. Most layers are alone in theirs.

    With `model_types`, these are the sets of that model. Without, they are those of any model.
    """
    types = None if model_types is None else list(model_types)
    families = [family.split() for family in _ALWAYS] + [
        family.split()
        for family, pattern in _SOMETIMES.items()
        if types is None or (pattern and any(re.fullmatch(pattern, each) for each in types))
    ]
    siblings = defaultdict(list)
    for name in names:
        parent, dot, leaf = name.rpartition(".")
        siblings[parent + dot].append(leaf)
    found: list[list[str]] = []
    for prefix, leaves in siblings.items():
        set_of = {leaf: {leaf} for leaf in leaves}
        for family in families:
            joined = {other for leaf in family if leaf in set_of for other in set_of[leaf]}
            set_of |= dict.fromkeys(joined, joined)
        ordered = (tuple(prefix + n for n in leaves if n in set_of[leaf]) for leaf in leaves)
        found += map(list, dict.fromkeys(ordered))
    return found
