"""Draws stay correct when they are repeated often, and in a forked process."""

import wengert as wg
from tests.support.assertions import assert_close
from tests.support.processes import linux_only, run_python


def test_frequent_small_draws_stay_the_same():
    key = wg.random.key(5)
    draw = lambda: [wg.random.randint(key, (3, 11), 0, 9), wg.random.normal(key, (3, 11)), wg.random.split(key, 13)]
    first, *_, last = (draw() for _ in range(60))
    for a, b in zip(first, last, strict=True):
        assert_close(a, b, 0)


@linux_only
def test_a_child_draws_although_another_thread_was_drawing():
    source = """
        import os, signal, threading, wengert as wg
        from wengert.random import stream
        held = threading.Thread(target=stream._advance_lock.current.acquire)
        held.start(), held.join()
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(len(wg.random.next_key()))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))"""
    assert run_python(source) == "2"
