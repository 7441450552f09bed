"""examples/moe_gpt_oss.py, against float64 and against `transformers`."""

import json

import numpy as np
import pytest
from moe.layers import FROM_16_BIT
from support.inputs import normal
from support.peers import torch_and_transformers
from support.reference import E2M1, assert_close, f64

pytest.importorskip("safetensors")

import moe_gpt_oss
from safetensors.numpy import load_file, save_file

PREFIX, X = "model.layers.0.mlp.", normal((16, 160))


@pytest.fixture
def folder(tmp_path):
    moe_gpt_oss.write_checkpoint(tmp_path)
    return tmp_path


def stored(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name.removeprefix(PREFIX): a for name, a in tensors.items()}


def decoded(tensors, projection):
    blocks, scales = (tensors[f"experts.{projection}_{part}"] for part in ("blocks", "scales"))
    values = E2M1[np.stack([blocks % 16, blocks // 16], -1)]
    return (values * 2 ** (f64(scales) - 127)[..., None, None]).reshape(*scales.shape[:2], -1)


def reference(tensors, top_k, limit):
    """The block's result for X, and the share of pre-activations that are above the limit."""
    gate_up, down = decoded(tensors, "gate_up_proj"), decoded(tensors, "down_proj")
    y, is_clamped = np.zeros(X.shape), []
    for x, row in zip(f64(X), y, strict=True):
        odds = np.exp(f64(tensors["router.weight"]) @ x + f64(tensors["router.bias"]))
        chosen = np.argsort(-odds)[:top_k]
        for e in chosen:
            both = gate_up[e] @ x + f64(tensors["experts.gate_up_proj_bias"][e])
            is_clamped.append(both > limit)
            gate, up = np.minimum(both, limit).reshape(-1, 2).T
            hidden = gate / (1 + np.exp(-1.702 * gate)) * (np.maximum(up, -limit) + 1)
            own = down[e] @ hidden + f64(tensors["experts.down_proj_bias"][e])
            row += odds[e] / odds[chosen].sum() * own
    return y, np.mean(is_clamped)


def edit_config(folder, **changes):
    """None removes an entry."""
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {name: value for name, value in config.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(kept))


def test_a_block_of_the_chosen_layer_follows_its_config(folder):
    tensors = stored(folder)
    renamed = {f"model.layers.3.mlp.{name}": a for name, a in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    edit_config(folder, num_experts_per_tok=3, swiglu_limit=5.0)
    expected, clamped = reference(tensors, top_k=3, limit=5.0)
    assert clamped > 0.02
    assert_close(moe_gpt_oss.serve(moe_gpt_oss.load(folder, 3), X), expected, FROM_16_BIT)


def test_the_command_runs_with_no_folder(capsys):
    moe_gpt_oss.main([])
    first, second = capsys.readouterr().out.splitlines()
    assert first == "8 experts of 160 x 96 in mxfp4: 0.2 MB"
    assert 0 < float(second.split()[-1]) < np.inf


def test_a_missing_tensor_is_named(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors[f"{PREFIX}experts.down_proj_scales"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=f"{PREFIX}experts.down_proj_scales is in none of the 1 "):
        moe_gpt_oss.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "granitemoe"}, "model_type='granitemoe'.* needs 'gpt_oss'"),
        ({"quantization_config": None}, "has no quantization_config"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method='awq'.* needs 'mxfp4'"),
        ({"swiglu_limit": None}, "has no swiglu_limit"),
    ],
)
def test_an_unsupported_or_missing_setting_is_named(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        moe_gpt_oss.load(folder)


@pytest.mark.long
def test_the_block_matches_transformers_on_the_weights_that_it_decodes(folder):
    torch, _ = torch_and_transformers()
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss import modeling_gpt_oss as modeling

    state = {name: torch.tensor(f64(a)) for name, a in stored(folder).items()}
    for name in ("experts.gate_up_proj", "experts.down_proj"):
        blocks, scales = (state.pop(f"{name}_{part}").byte() for part in ("blocks", "scales"))
        state[name] = convert_moe_packed_tensors(blocks, scales)
    sizes = {"hidden_size": 160, "intermediate_size": 96, "num_local_experts": 8}
    config = modeling.GptOssConfig(**sizes, num_experts_per_tok=4, experts_implementation="eager")
    theirs = modeling.GptOssMLP(config).double()
    theirs.load_state_dict(state)
    expected = theirs(torch.tensor(f64(X))[None])[0][0].detach().numpy()
    assert_close(moe_gpt_oss.serve(moe_gpt_oss.load(folder), X), expected, FROM_16_BIT)
