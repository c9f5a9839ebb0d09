"""Runs llama.cpp's programs, found on `PATH`, for the decoder benchmark.

Its times are those that `llama-batched-bench` reports for as many tokens. They leave out tokenizing
and sampling, which ours include.
"""

import dataclasses
import importlib.util
import json
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from experiments.bench.race import Contestant
from jaxnets.predictor import usable_cores

# For each of our precisions, the forms of which it takes the fastest.
FORMS = {"float32": ("F16", "BF16"), "bfloat16": ("BF16",), "int8": ("Q8_0",)}


def why_unavailable(name: str) -> str | None:
    """Returns why this Hugging Face model cannot be run, or None if it can."""
    for program in "llama-quantize", "llama-batched-bench", "llama-completion":
        if not shutil.which(program):
            return f"{program} is not on PATH"
    if not importlib.util.find_spec("gguf"):
        return "the gguf package is not installed"
    is_llama = transformers.AutoConfig.from_pretrained(name).model_type == "llama"
    return None if is_llama else "the benchmark converts only the Llama architecture"


def _run(*arguments: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{arguments[0]} failed:\n{done.stderr[-2000:]}")
    return done


def convert(name: str, folder: Path) -> None:
    """Writes the model to `folder`, as a file for each form."""
    exact = folder / "F32.gguf"
    _write_gguf(name, exact)
    for form in {form for forms in FORMS.values() for form in forms}:
        _run("llama-quantize", exact, folder / f"{form}.gguf", form)
    exact.unlink()


def _write_gguf(name: str, path: Path) -> None:
    """Does what llama.cpp's `convert_hf_to_gguf.py` does for SmolLM2, which few builds install."""
    import gguf

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer, config = transformers.AutoTokenizer.from_pretrained(name), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    ids, kinds = range(config.vocab_size), gguf.TokenType
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special = tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(ids))
    writer.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, tensor in model.named_parameters():  # a tied head is left out
        array = tensor.detach().numpy()
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbouring features
            halves = array.reshape(-1, 2, config.head_dim // 2, array.shape[1])
            array = halves.swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(f"{names[key.removesuffix('.weight')]}.weight", array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def completion(folder: Path, form: str, prompt: str, tokens: int) -> list[str]:
    """Returns the command that prints the greedy continuation of `prompt`."""
    settings = f"-n {tokens} -t {usable_cores()} -c 512 --temp 0 --ignore-eos"
    plain = "-no-cnv --no-warmup --no-display-prompt -fit off"
    model = str(folder / f"{form}.gguf")
    return ["llama-completion", "-m", model, "-p", prompt, *settings.split(), *plain.split()]


def check(folder: Path, prompt: str, tokens: int, expected: str) -> str:
    """Raises unless the converted model continues `prompt` as the original does.

    Returns the instruction sets that llama.cpp was built for. A packaged build may lack this
    processor's, and is then several times slower than one made with `GGML_NATIVE=ON`.
    """
    done = _run(*completion(folder, "F16", prompt, tokens))
    if done.stdout.strip() != expected.strip():
        raise AssertionError(f"llama.cpp wrote {done.stdout!r} in place of {expected!r}")
    features = done.stderr.partition("CPU :")[2].partition("\n")[0]
    return ", ".join(re.findall(r"(\w+) = 1", features))


@dataclasses.dataclass
class _SelfTimed(Contestant):
    """A contestant whose function returns its own time, which leaves out loading the model."""

    def turn(self) -> float:
        return self.function(*self.inputs[0])


def _seconds(path: Path, flash: str, lengths: Sequence[int], tokens: int) -> float:
    # As for us, the prompt gives the first new token, and each of the others takes a step.
    sizes = {"-npp": round(np.mean(lengths)), "-ntg": tokens - 1, "-npl": len(lengths)}
    settings = sizes | {"-c": 512 * len(lengths), "-t": usable_cores(), "-fa": flash, "-m": path}
    words = (word for pair in settings.items() for word in pair)
    output = _run("llama-batched-bench", *words, "--output-format", "jsonl").stdout
    # With no steps after the prompt, their speed is NaN, which is not JSON.
    return float(re.findall(r'"t": ([\d.]+)', output)[0])


def in_best_form(
    folder: Path, precision: str, lengths: Sequence[int], tokens: int
) -> tuple[str, Contestant]:
    """Finds the fastest form for prompts of these lengths, with flash attention or without."""
    trials: dict[str, Any] = {
        f"{form}, flash attention {flash}": (folder / f"{form}.gguf", flash, lengths, tokens)
        for form in FORMS[precision]
        for flash in ("on", "off")
    }
    best = min(trials, key=lambda form: _seconds(*trials[form]))
    return best, _SelfTimed(_seconds, [trials[best]])
