"""What reaches spawned workers although no plain pickle could carry it."""

from multiprocessing.context import assert_spawning
from multiprocessing.managers import SyncManager

from support import ours


def test_functions_sent_by_value_share_their_modules_globals(run, script):
    script("STATE, SCALE = {}, 1\ndef scaled(): return lambda: SCALE", "settings.py")
    run("""
        import random, sys
        import ringloader, settings, torch
        from settings import STATE

        rebound, edited, parents, set_by_value = None, random.Random(0), {}, None

        def initialise(_):
            global rebound, only_in_workers
            rebound = only_in_workers = settings.STATE["seed"] = torch.initial_seed()
            settings.SCALE += 1
            edited.seed(rebound)

        class Reads:
            def __getitem__(self, index):
                return set_by_value

        if __name__ == "__main__":
            parents["value"], under_guard, settings.SCALE = 5, 6, 7
            scale = settings.scaled()

            def initialise_by_value(worker):
                global set_by_value
                initialise(worker)
                set_by_value = rebound

            def collate(sample):
                seeds = {sample, rebound, only_in_workers, STATE["seed"], torch.initial_seed()}
                in_step = edited.random() == random.Random(rebound).random()
                return len(seeds), in_step, parents["value"], under_guard, scale()

            loader = ringloader.DataLoader(
                Reads(), None, sampler=[0], num_workers=1, multiprocessing_context="spawn",
                collate_fn=collate, worker_init_fn=initialise_by_value,
            )
            assert (got := [*loader, *loader]) == [(1, True, 5, 6, 8)] * 2, got
    """)


class ForeignLock:
    def __getstate__(self):
        assert_spawning(self)
        return {"value": 7}


class Holder:
    def __init__(self, proxy):
        self.proxy, self.key, self.lock = proxy, proxy._authkey, ForeignLock()

    def __getitem__(self, index):
        return self.proxy[index], len(self.key), self.lock.value


def test_proxies_keys_and_other_packages_locks_reach_spawned_workers():
    with SyncManager(authkey=b"its own key") as manager:
        options = {"batch_size": None, "sampler": [1], "multiprocessing_context": "spawn"}
        with ours(Holder(manager.list([5, 6])), num_workers=1, **options) as loader:
            assert [*loader, *loader] == [[6, 11, 7]] * 2
