import asyncio

from airflow_tfsub.triggers import sleepers
from airflow_tfsub.triggers.sleepers import Sleepers


def test_only_those_with_news_wake_and_the_loop_gets_turns_between_checks(monkeypatch):
    monkeypatch.setattr(sleepers, "CHECK_SECONDS", 0.01)
    changed, checks, longest = set(), [0], [0]

    def has_changed(number):
        checks[0] += 1
        return number in changed

    async def play():
        shared = Sleepers.for_current_loop()
        tasks = [asyncio.create_task(shared.sleep(600, lambda n=n: has_changed(n))) for n in range(1000)]
        await shared.sleep(0.001, bool)
        tasks[0].cancel()
        changed.update([0, 5, 999])
        while not tasks[999].done():
            checks[0] = 0
            await asyncio.sleep(0)
            longest[0] = max(longest[0], checks[0])
        return [number for number, task in enumerate(tasks) if task.done()]

    assert (asyncio.run(play()), longest[0]) == ([0, 5, 999], sleepers.BATCH)
