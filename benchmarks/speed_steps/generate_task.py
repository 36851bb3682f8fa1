"""Write a dataset of phantoms and a finished task of four steps per fold: python -m speed_steps.generate_task"""

from pathlib import Path

import autoseg
from autoseg.core.files import read_json, write_json
from autoseg.io.phantoms import write_phantom_dataset


def main() -> None:
    write_phantom_dataset(Path("Phantoms"), training_case_count=10, test_case_count=3)
    plan_path = autoseg.plan("Phantoms", budget="30s", profile="laptop").folder / "plan.json"
    plan = read_json(plan_path)
    for configuration in plan["configurations"].values():
        configuration["training"]["stages"][0]["steps"] = 4
    write_json(plan_path, plan)
    autoseg.train("Phantoms")
    autoseg.compare("Phantoms", ["CT"])
    autoseg.select("Phantoms")


if __name__ == "__main__":
    main()
