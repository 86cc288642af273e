"""Ctrl-C, cancelling, the GIL and callbacks. A step is seen to have stopped by its updates."""

import os
import signal
import socket
import threading
import time
import unittest
from contextlib import contextmanager

import numpy as np
import spikefit
from spikefit import _runner
from support import assert_same, batch, small_net, small_plan, weights


@contextmanager
def during_the_step(arena, action):
    """Acts from another thread once the library has begun to write, which needs the GIL free."""
    seen = arena.copy()

    def wait():
        deadline = time.monotonic() + 60
        while (arena[::64] == seen[::64]).all() and time.monotonic() < deadline:
            time.sleep(0.001)
        action()

    thread = threading.Thread(target=wait)
    thread.start()
    try:
        yield
    finally:
        thread.join()


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


class LongSteps(unittest.TestCase):
    def setUp(self):
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.addCleanup(signal.signal, signal.SIGINT, previous)
        model = spikefit.Model("fashion")
        plan = spikefit.Plan(model, budget="min", batch=32, timesteps=64, threads=1)
        self.assertGreater(plan.seconds, _runner._WORTH_CANCELLING_SECONDS)
        room = np.zeros(plan.arena_bytes + 256, np.uint8)
        self.arena = room[-room.ctypes.data % 256 :]
        self.net = spikefit.Net(plan, arena=self.arena)
        self.images = np.random.default_rng(0).random((32, 1, 28, 28), np.float32)

    def train(self, samples=32):
        return self.net.train(self.images[:samples], [1] * samples)

    def test_ctrl_c_stops_a_step_and_leaves_the_net_as_it_was(self):
        before = weights(self.net)
        reader, writer = socket.socketpair()
        with reader, writer:
            writer.setblocking(False)
            reader.settimeout(60)
            signal.set_wakeup_fd(writer.fileno())  # as asyncio does
            with self.assertRaises(KeyboardInterrupt), during_the_step(self.arena, press_ctrl_c):
                self.train()
            self.assertEqual(signal.set_wakeup_fd(-1), writer.fileno())
            self.assertEqual(reader.recv(1), bytes([signal.SIGINT]))
        self.assertIs(signal.getsignal(signal.SIGINT), signal.default_int_handler)
        assert_same(weights(self.net), before)
        self.train(2)
        self.assertEqual(self.net.steps, 1)

    def test_a_handler_of_the_programs_own_lets_the_step_finish(self):
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(True))
        with during_the_step(self.arena, press_ctrl_c):
            self.train()
        self.assertEqual((heard, self.net.steps), ([True], 1))

    def test_another_thread_may_cancel_and_nothing_else(self):
        refusals = []

        def meddle():
            for call in [self.net.close, lambda: self.train(2)]:
                try:
                    call()
                except spikefit.InvalidInput as error:
                    refusals.append("in use" in str(error))
            self.net.cancel()

        with self.assertRaises(spikefit.Cancelled), during_the_step(self.arena, meddle):
            self.train()
        self.assertEqual((refusals, self.net.steps), ([True, True], 0))


class Callbacks(unittest.TestCase):
    def test_progress_rises_to_the_end(self):
        fractions = []
        spikefit.Net(small_plan(), on_progress=fractions.append).train(*batch())
        self.assertEqual(fractions, sorted(fractions))
        self.assertAlmostEqual(fractions[-1], 1, 2)

    def test_an_exception_comes_out_and_spoils_no_later_step(self):
        for when, steps in [(0, 0), (0.999, 1)]:  # the second is too late to stop the update
            armed = [True]

            def fail(fraction, when=when, armed=armed):
                if armed and fraction >= when:
                    raise ZeroDivisionError("mine")

            net, undisturbed = spikefit.Net(small_plan(), seed=1, on_progress=fail), small_net()
            self.assertRaisesRegex(ZeroDivisionError, "mine", net.train, *batch())
            self.assertEqual(net.steps, steps)
            armed.clear()
            net.train(*batch())
            for _ in range(steps + 1):
                undisturbed.train(*batch())
            assert_same(weights(net), weights(undisturbed))

    def test_a_callback_cannot_use_its_net(self):
        net = spikefit.Net(small_plan(), on_progress=lambda _: net.close())
        self.assertRaisesRegex(spikefit.InvalidInput, "in use", net.train, *batch())

    def test_cancelling_beforehand_stops_one_batch(self):
        net = small_net()
        net.cancel()
        self.assertRaises(spikefit.Cancelled, net.train, *batch())
        self.assertEqual(net.train(*batch()).samples, 5)
