"""The options that depend on NVRTC's version."""

import pytest

nvrtc = pytest.importorskip("rwkvtrain.ops.nvrtc", reason="needs the cuda-check extra")


@pytest.mark.parametrize(
    ("version", "has_cache"), [((12, 6), False), ((12, 9), True), ((13, 0), True)]
)
def test_nvrtc_s_own_cache_is_off_where_it_has_one(monkeypatch, tmp_path, version, has_cache):
    monkeypatch.setenv("RWKVTRAIN_CACHE", str(tmp_path))
    monkeypatch.setattr(nvrtc, "version", lambda: version)
    monkeypatch.setattr(
        nvrtc, "_compile", lambda name, sources, options: nvrtc.Cubin(b"", " ".join(options))
    )
    log = nvrtc.compile_cubin("empty.cu", {"empty.cu": ""}, [], 80).log
    assert ("--no-cache" in log) == has_cache
