#!/usr/bin/env python3
"""Compares `moebius logits` with transformers, on a tiny random model of each family.

  transformers_parity.py MOEBIUS LLAMA_CPP [--models DIR] [--only REGEX] [-- MORE ARGUMENTS FOR logits]

llama.cpp's converter writes the GGUF files, so they have the tensor names and layouts of published ones.
Making them needs torch, transformers 5 and the converter's own requirements. Models that are already
in DIR are used again, which needs only numpy.

The error at a position is |ours - expected| / |expected|. The f16 cache alone gives up to 0.2 %, and
a near-tie in routing can spoil a position.
"""

# Only making the models needs torch, transformers and the converter.
# mypy: disable-error-code="import-not-found"

import argparse
import copy
import logging
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

VOCABULARY = 203
END_TOKEN = 7
IDS = [END_TOKEN if i in (20, 33, 34) else (i * i * 31 + i * 17 + 3) % VOCABULARY for i in range(48)]
MEDIAN_LIMIT = 0.003
NINTH_DECILE_LIMIT = 0.01

Config = dict[str, Any]


@dataclass
class Case:
    model_class: str
    config: Config
    converter_options: dict[str, bool] = field(default_factory=dict)


COMMON: Config = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "intermediate_size": 32,
    "max_position_embeddings": 2048,
    "eos_token_id": END_TOKEN,
}
GRANITE: Config = {
    "num_local_experts": 7,
    "tie_word_embeddings": True,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.4,
    "logits_scaling": 2.0,
}
QWEN: Config = {"head_dim": 32, "num_experts": 7, "moe_intermediate_size": 32}
QWEN3 = QWEN | {"norm_topk_prob": True}
YARN: Config = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 8.0, "original_max_position_embeddings": 256}
GPT_OSS: Config = {"head_dim": 32, "num_local_experts": 7, "sliding_window": 6}
PARTIAL_ROPE: Config = {"rope_type": "default", "rope_theta": 1e3, "partial_rotary_factor": 0.5}
HYBRID = QWEN | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": PARTIAL_ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
QWEN4 = HYBRID | {
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "ple_layer_ids": [3],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 300,
    "split_ngram_parts": 2,
    # With this many heads, hardly any block scores exactly 0: transformers leaves the order of ties open.
    "indexer_n_heads": 8,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
FUSED_QKV = {"fuse_qkv": True}
FUSED = FUSED_QKV | {"fuse_gate_up_exps": True}
CASES = {
    "granitemoe": Case("GraniteMoeForCausalLM", GRANITE),
    "granitemoe-shared": Case("GraniteMoeSharedForCausalLM", GRANITE | {"shared_intermediate_size": 64}),
    "qwen3moe": Case("Qwen3MoeForCausalLM", QWEN3),
    "qwen3moe-yarn": Case("Qwen3MoeForCausalLM", QWEN3 | {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "gpt-oss": Case("GptOssForCausalLM", GPT_OSS | {"rope_parameters": YARN | {"truncate": False}}),
    "gpt-oss-fused": Case("GptOssForCausalLM", GPT_OSS | {"rope_parameters": YARN | {"truncate": True}}, FUSED_QKV),
    "qwen3next": Case("Qwen3NextForCausalLM", HYBRID | {"rope_parameters": PARTIAL_ROPE}),
    "qwen35moe": Case("Qwen3_5MoeForCausalLM", HYBRID),
    "qwen35moe-fused": Case("Qwen3_5MoeForCausalLM", HYBRID, FUSED),
    "qwen4exp": Case("Qwen4ExpForCausalLM", QWEN4),
    "qwen4exp-fused": Case("Qwen4ExpForCausalLM", QWEN4, FUSED),
}


def save_random_model(case: Case, folder: Path, logits_file: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    model_class = getattr(transformers, case.model_class)
    config = model_class.config_class(**copy.deepcopy(COMMON | case.config), attn_implementation="eager")
    model = model_class(config).eval()
    with torch.no_grad():
        # The usual initial weights are so small and even that the logits would hide most mistakes.
        for name, weights in model.named_parameters():
            if "A_log" in name or "dt_bias" in name:
                weights.normal_(-1, 0.5)
            elif weights.dim() == 1:
                weights.add_(0.3 * torch.randn_like(weights))
            elif "conv1d" in name or ("gate_up_proj" in name and case.model_class.startswith("GptOss")):
                weights.normal_(0, 0.5)
            else:
                weights.normal_(0, 0.15)
        model(torch.tensor([IDS]), use_cache=False).logits.numpy().tofile(logits_file)
    model.save_pretrained(folder)


def convert(case: Case, llama_cpp: Path, folder: Path, model_file: Path) -> None:
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    import conversion
    import gguf

    settings = conversion.ModelBase.load_hparams(folder, False)
    if "layer_types" in case.config:
        # The converter knows the layer types as published checkpoints spell them, but transformers renames some.
        # Those checkpoints also declare a draft block, which these models omit.
        settings |= {"layer_types": case.config["layer_types"], "mtp_num_hidden_layers": 1}
    converter = conversion.get_model_class(case.model_class)
    converter.set_vocab = converter._set_vocab_none
    converter(folder, gguf.LlamaFileType.ALL_F32, model_file, hparams=settings, **case.converter_options).write()
    if "indexer_compress_ratio" in case.config:
        ratios = gguf.GGUFReader(model_file).fields["qwen4exp.attention.compress_ratios"].contents()
        assert ratios[:4] == [0, 4, 0, 4], f"the converter wrote the compress ratios {ratios}"


def compare(moebius: Path, model_file: Path, logits_file: Path, out: Path, more: list[str]) -> tuple[bool, str]:
    command = [str(moebius), "logits", str(model_file), "--ids", ",".join(map(str, IDS)), "--out", str(out), *more]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        return False, done.stderr.strip()
    expected = np.fromfile(logits_file, np.float32).reshape(len(IDS), VOCABULARY)
    ours = np.fromfile(out, np.float32).reshape(expected.shape)
    error = np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1)
    median, upper = np.quantile(error, [0.5, 0.9])
    passed = bool(median < MEDIAN_LIMIT and upper < NINTH_DECILE_LIMIT)
    return passed, f"median {median:.1e}, ninth decile {upper:.1e}, worst {error.max():.1e}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("moebius", type=Path, help="the binary")
    parser.add_argument("llama_cpp", type=Path, help="the folder that holds convert_hf_to_gguf.py")
    parser.add_argument("--models", type=Path, metavar="DIR", help="where to keep the models and their logits")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, more = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    logging.disable(logging.WARNING)

    results = []
    for name in filter(re.compile(args.only).search, CASES):
        with tempfile.TemporaryDirectory() as scratch_name:
            scratch = Path(scratch_name)
            models = args.models or scratch
            model_file, logits_file = models / f"{name}.gguf", models / f"{name}.f32"
            if not model_file.exists():
                models.mkdir(parents=True, exist_ok=True)
                save_random_model(CASES[name], scratch / name, logits_file)
                convert(CASES[name], args.llama_cpp, scratch / name, model_file)
            passed, detail = compare(args.moebius, model_file, logits_file, scratch / "ours.f32", more)
        print(f"{'ok  ' if passed else 'FAIL'} {name}: {detail}", flush=True)
        results.append(passed)
    print(f"{sum(results)} of {len(results)} cases agree with transformers")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
