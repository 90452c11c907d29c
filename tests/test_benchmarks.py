from benchmarks import gpu


def test_the_gpu_benchmark_agrees_with_its_baselines_at_a_tiny_size(capsys, recwarn):
    gpu.main(gpu.TINY)
    assert len(capsys.readouterr().out.splitlines()) == 2 + 6
