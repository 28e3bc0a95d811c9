"""`python -m benchmarks [NAME...]`. It exits 1 if a target is missed."""

import compileall
import sys
import tempfile
from pathlib import Path

from benchmarks import agent_memory, dag_import, submit_to_verdict
from benchmarks.measuring import ROOT

BENCHMARKS = {module.__name__.rpartition(".")[2]: module for module in (submit_to_verdict, dag_import, agent_memory)}


def main() -> int:
    names = sys.argv[1:] or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"No benchmark is called {', '.join(unknown)}. Use: {', '.join(BENCHMARKS)}")
    # As an installed package has, and as Airflow and TensorFlow have here.
    compileall.compile_dir(ROOT / "airflow_tfsub", quiet=1)
    missed = False
    for name in names:
        print(f"{name}:", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            figure = BENCHMARKS[name].measure(Path(folder))
        target = BENCHMARKS[name].TARGET
        missed |= figure > target
        print(f"  {figure:.3f} against a target of {target}: {'MISSED' if figure > target else 'met'}", flush=True)
    return int(missed)


sys.exit(main())
