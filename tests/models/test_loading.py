"""Loading installs nothing and accepts no incomplete model; exports are whole or absent."""

import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch

import lens_probes as lp
from lens_probes.models import loading
from tests import tiny


@pytest.fixture
def incomplete(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "incomplete")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    (folder / "model.safetensors").unlink()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_checkpoint_that_lacks_a_tensor_is_refused(incomplete, backend, model):
    with pytest.raises(ValueError, match=r"lacks 1 .*layers\.1\.mlp\.up_proj"):
        lp.load_model(incomplete, backend=backend)
    with pytest.raises(ValueError, match="lacks 1"):
        lp.load_weights(model, incomplete)


def test_a_multimodal_checkpoint_loads_without_installing_anything(
    folder_of, monkeypatch, tmp_path
):
    folder, commands = folder_of("gemma3"), []

    def refuse(command, *args, **kwargs):
        commands.append(command)
        raise PermissionError

    monkeypatch.setattr(subprocess, "Popen", refuse)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    model = lp.load_model(folder)
    pruned = lp.prune(model, "magnitude").save_pretrained(tmp_path / "pruned")
    assert lp.load_weights(model, pruned).sparsity >= 0.5
    assert not [command for command in commands if "install" in command]


def test_a_bridge_that_departs_from_hugging_face_is_refused(folder_of, monkeypatch):
    from transformer_lens.model_bridge.generalized_components import UnembeddingBridge

    forward = UnembeddingBridge.forward
    monkeypatch.setattr(UnembeddingBridge, "forward", lambda *args: 2 * forward(*args))
    with pytest.raises(ValueError, match="does not reproduce"):
        lp.load_model(folder_of("llama"))


def test_a_model_in_place_of_a_name_or_of_heads_gets_the_right_call(hf, model):
    with pytest.raises(TypeError, match=r"boot_transformers\(name, hf_model=model\)"):
        lp.load_model(hf)
    with pytest.raises(TypeError, match=r"takes no model.*lp\.scale_heads\('4\.3'\)"):
        lp.scale_heads(model, "4.3")


def test_an_export_goes_through_a_link_to_an_empty_folder(model, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    lp.save_pretrained(model, lp.scale_heads("0.1"), tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real" / "config.json").is_file()


def test_an_export_killed_thirty_times_is_whole_or_absent(load, tmp_path, monkeypatch):
    model, fork = load("llama"), multiprocessing.get_context("fork")
    pruned, started, n_absent = lp.prune(model, "magnitude"), fork.Event(), 0
    expected = pruned.save_pretrained(tmp_path / "whole")
    save = type(model.original_model).save_pretrained

    def announce_and_save(*args, **kwargs):
        started.set()
        return save(*args, **kwargs)

    def export(folder):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        pruned.save_pretrained(folder)

    monkeypatch.setattr(type(model.original_model), "save_pretrained", announce_and_save)
    rng = random.Random(0)
    for attempt in range(30):
        folder = tmp_path / str(attempt)
        started = fork.Event()
        child = fork.Process(target=export, args=(folder,))
        child.start()
        assert started.wait(120)
        time.sleep(rng.uniform(0, 0.25) * (attempt % 2) * rng.random())
        child.kill()
        child.join()
        n_absent += not folder.exists()
        for name in os.listdir(expected) if folder.exists() else ():
            assert (folder / name).read_bytes() == (expected / name).read_bytes()
    assert n_absent, "some kills must come before the end"
    tiny.plain(expected)


def test_an_idle_gpu_is_mentioned_once_and_too_small_a_one_before_loading(folder_of, monkeypatch):
    loaded = lp.load_model(folder_of("llama"))
    loading._mention_the_gpu.cache_clear()
    monkeypatch.setitem(loading._LOADERS, "bridge", lambda *args, **options: loaded)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    with pytest.warns(UserWarning, match="There is a GPU") as said:
        for device in ("cpu", None, None):
            lp.load_model(folder_of("llama"), device=device)
    assert [warning.filename for warning in said] == [__file__]
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda gpu: (50_000, 0))
    with pytest.raises(MemoryError, match=r"cannot offload the rest\. Use dtype='bfloat16'"):
        lp.load_model(folder_of("llama"), device_map="auto")
    lp.load_model(folder_of("llama"), device_map="auto", dtype="bfloat16")


def test_downloads_show_their_progress_and_a_gated_model_its_instructions(monkeypatch):
    from huggingface_hub.utils import are_progress_bars_disabled

    def gated(*args, **options):
        assert not are_progress_bars_disabled()
        raise OSError("You are trying to access a gated repo.\nMake sure to have access to it.")

    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", gated)
    with pytest.raises(FileNotFoundError, match=r"gated repo\. Make sure to have access"):
        lp.load_model("some/model")
