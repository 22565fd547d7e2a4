"""Inductor's builds are awaited late only by the thread that asked for that."""

from concurrent.futures import ThreadPoolExecutor

from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import LambdaFuture

from kernelarc.runtime.torch_compat import workers


def test_only_this_thread_waits_at_a_kernel_s_first_use(monkeypatch):
    monkeypatch.setattr("torch._inductor.async_compile.get_compile_threads", lambda: 2)
    awaited = []

    def loaded(name):
        scope = {"kernel": LambdaFuture(lambda: awaited.append(name) or abs)}
        AsyncCompile().wait(scope)
        return scope

    with workers.without_waiting(), ThreadPoolExecutor(1) as thread:
        own = loaded("own")
        thread.submit(loaded, "other").result()
    loaded("later")
    assert awaited == ["other", "later"]
    assert own["kernel"](-3) == 3 and own["kernel"] is abs
