"""examples/granite.py and its command line, against float64 and against `transformers`."""

import gc
import re
import runpy
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from moe.layers import FROM_16_BIT
from support.peers import torch_and_transformers
from support.reference import assert_close, f64

pytest.importorskip("safetensors")

import granite

from quantized import granite_reference as reference
from quantized.granite_reference import CONFIG, QUANTIZED, VOCABULARY, write

TENSORS = reference.random_tensors()
# Most tests run 6 tokens in caches of 12, so that they share their compiled programs.
TOKENS, CAPACITY = [5, 41, 0, 17, 5, 30, 47, 2, 23, 9, 36, 11], 12
PROMPT = TOKENS[:6]
# Each format's bits for an element of a 128 x 128 matrix, scales included.
BITS = {
    "fp8-block": 8 + 32 / 128**2,
    "fp8-channel": 8 + 32 / 128,
    "fp8-tensor": 8 + 32 / 128**2,
    "mxfp4": 4 + 8 / 32,
    "nvfp4": 4 + 8 / 16 + 32 / 128,
    "int4": 4 + 16 / 128,
    "int4-zeros": 4 + 24 / 128,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return granite.load(write(tmp_path_factory.mktemp("granite"), TENSORS))


def logits_of(model, tokens=PROMPT):
    return granite.forward(model, tokens, granite.empty_caches(model, max(CAPACITY, len(tokens))))


def without(entries, name):
    return {key: value for key, value in entries.items() if key != name}


def greedy(count):
    tokens = list(PROMPT)
    for _ in range(count):
        tokens.append(reference.logits(TENSORS, tokens)[-1].argmax())
    return tokens[len(PROMPT) :]


def perplexity(*windows):
    losses = [
        -np.log(reference.softmax(row)[target])
        for window in windows
        for row, target in zip(reference.logits(TENSORS, window[:-1]), window[1:], strict=True)
    ]
    return np.exp(np.mean(losses))


def test_a_prompt_and_then_single_tokens_give_the_reference_logits(model):
    caches = granite.empty_caches(model, CAPACITY)
    found = [*np.asarray(granite.forward(model, PROMPT, caches))]
    for start in range(len(PROMPT), CAPACITY):
        found += [*np.asarray(granite.forward(model, [TOKENS[start]], caches, start))]
    assert_close(np.array(found), reference.logits(TENSORS, TOKENS), FROM_16_BIT)


@pytest.mark.parametrize(
    "format",
    [
        pytest.param(name, marks=() if name in ("fp8-block", "nvfp4") else pytest.mark.long)
        for name in without(granite.FORMATS, "bfloat16")
    ],
)
def test_a_quantised_model_gives_the_logits_of_its_decoded_weights(tmp_path, format):
    model = granite.load(write(tmp_path, TENSORS), format)
    decoded = {
        f"model.layers.{index}.{name}.weight": f64(getattr(layer, field))
        for index, layer in enumerate(model.layers)
        for field, (name, _) in QUANTIZED.items()
    }
    assert 8 * granite.size_in_bytes(model.layers[0].q) == BITS[format] * 128**2
    for name, w in decoded.items():
        # Rounding to 3 bits of mantissa, or to 1.
        assert_close(w, f64(TENSORS[name]), 2**-4 if "fp8" in format else 2**-2)
    assert_close(logits_of(model), reference.logits(TENSORS | decoded, PROMPT), FROM_16_BIT)


def test_a_tied_head_is_the_embedding_and_counts_once(tmp_path):
    tensors = without(TENSORS, "lm_head.weight")
    model = granite.load(write(tmp_path, tensors, CONFIG | {"tie_word_embeddings": True}))
    np.testing.assert_array_equal(model.head, tensors["model.embed_tokens.weight"])
    assert granite.size_in_bytes(model) == sum(a.nbytes for a in tensors.values())


def test_generation_is_greedy(model):
    assert list(granite.generate(model, PROMPT, 6)) == greedy(6)


@pytest.mark.long
def test_generation_stops_at_the_end_of_text(model):
    tokens = greedy(6)
    model = model._replace(settings=model.settings._replace(eos_token_id=tokens[3]))
    assert list(granite.generate(model, PROMPT, 6)) == tokens[: tokens.index(tokens[3])]


def test_perplexity_scores_each_token_once(model):
    tokens = [*TOKENS, 3]
    found = granite.perplexity(model, tokens, window=6)
    assert found == pytest.approx(perplexity(tokens[:7], tokens[6:]), rel=FROM_16_BIT)


def test_tokens_that_do_not_fit_are_errors(model):
    with pytest.raises(ValueError, match="outside the model's vocabulary of 48"):
        logits_of(model, [1, VOCABULARY])
    with pytest.raises(ValueError, match="the caches hold 8 tokens, not 9"):
        granite.forward(model, PROMPT, granite.empty_caches(model, 8), 3)
    with pytest.raises(ValueError, match="at least 2 tokens, but the text has 1"):
        granite.perplexity(model, [1])


def test_a_missing_tensor_is_named(tmp_path):
    name = "model.layers.1.block_sparse_moe.output_linear.weight"
    with pytest.raises(ValueError, match=f"{name} is in none of the 2 "):
        granite.load(write(tmp_path, without(TENSORS, name)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIG | {"model_type": "mixtral"}, "model_type='mixtral'.* needs 'granitemoe'"),
        (CONFIG | {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        (CONFIG | {"attention_bias": True}, "attention_bias=True"),
        (CONFIG | {"quantization_config": {"quant_method": "awq"}}, "quantization_config=.*awq"),
        (CONFIG | {"rope_scaling": {"factor": 4}}, "rope_scaling="),
        (CONFIG | {"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        (without(CONFIG, "logits_scaling"), "has no logits_scaling"),
    ],
)
def test_an_unsupported_or_missing_setting_is_named(tmp_path, config, message):
    with pytest.raises(ValueError, match=message):
        granite.load(write(tmp_path, {}, config))


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


def save_tokenizer(folder, monkeypatch):
    transformers = pytest.importorskip("transformers")
    import tokenizers

    vocabulary = {words([token]): token for token in range(VOCABULARY)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}{% if add_generation_prompt %} w30{% endif %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, chat_template=template
    )
    tokenizer.save_pretrained(folder)


def mock_tokenizer(folder, monkeypatch):
    """Acts as the saved one does, since transformers takes CI too long to install."""
    transformers, streamed = Mock(), []
    tokenizer = transformers.AutoTokenizer.from_pretrained.return_value
    tokenizer.encode = lambda text: [int(word[1:]) for word in text.split()]
    tokenizer.apply_chat_template = lambda chat, **_: tokenizer.encode(f"{chat[0]['content']} w30")
    transformers.TextStreamer.return_value = Mock(
        put=streamed.extend, end=lambda: print(words(streamed))
    )
    monkeypatch.setitem(sys.modules, "transformers", transformers)
    monkeypatch.setitem(sys.modules, "huggingface_hub", Mock())


@pytest.mark.parametrize(
    "set_up", [mock_tokenizer, pytest.param(save_tokenizer, marks=pytest.mark.long)]
)
def test_the_command_answers_a_prompt_and_scores_a_file(tmp_path, capsys, monkeypatch, set_up):
    set_up(write(tmp_path, TENSORS), monkeypatch)
    main = runpy.run_module("granite_generate")["main"]

    main(["--model", str(tmp_path), "--max-tokens", "6", words(PROMPT[:-1])])
    assert capsys.readouterr().out == f"{words(greedy(6))}\n"

    (tmp_path / "text").write_text(words(TOKENS[:7]))
    main(["--model", str(tmp_path), "--perplexity", str(tmp_path / "text")])
    found = re.fullmatch(r"bfloat16: 1 MB, perplexity (\S+) on 7 tokens\n", capsys.readouterr().out)
    assert float(found[1]) == pytest.approx(perplexity(TOKENS[:7]), rel=FROM_16_BIT)


def their_model(folder, dtype):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False)


@pytest.mark.long
def test_transformers_agrees_with_the_reference_and_saves_a_folder_that_loads(tmp_path):
    torch, _ = torch_and_transformers()
    theirs = their_model(write(tmp_path, TENSORS), torch.float32)
    expected = f64(theirs(torch.tensor([TOKENS])).logits[0].detach())
    assert_close(reference.logits(TENSORS, TOKENS), expected, 1e-5)
    theirs.save_pretrained(tmp_path / "saved")
    assert_close(logits_of(granite.load(tmp_path / "saved"), TOKENS), expected, FROM_16_BIT)


@pytest.mark.long
def test_real_logits_are_as_near_to_float32_as_those_of_transformers_in_bfloat16():
    """Rounding changes some choices of experts, so no fixed bound follows from the GEMMs' own."""
    torch, transformers = torch_and_transformers()
    import granite_generate

    folder = granite_generate.folder_of(granite_generate.MODEL)
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(
        "A mixture-of-experts layer sends each token to a few of its experts, and adds up their "
        "answers. Most of its weights are idle for any one token, so a small batch spends its "
        "time reading memory. Storing each weight in 4 bits instead of 16 makes that read shorter, "
        "at some cost in accuracy.\n\ndef mean(values):\n    return sum(values) / len(values)\n"
    )
    theirs = their_model(folder, torch.bfloat16)
    with torch.no_grad():
        rounded = f64(theirs(torch.tensor([tokens])).logits[0].float())
        exact = f64(theirs.float()(torch.tensor([tokens])).logits[0])
    del theirs  # It takes 5 GB.
    gc.collect()

    ours = f64(logits_of(granite.load(folder), tokens))
    our_error, their_error = (
        np.linalg.norm(a - exact) / np.linalg.norm(exact) for a in (ours, rounded)
    )
    print(f"On {len(tokens)} tokens, our error is {our_error:.2e} and theirs {their_error:.2e}.")
    assert our_error <= their_error
