"""Writes constraints.txt from what pip would install for development today."""

import json
import subprocess
import sys
from pathlib import Path

HEADER = "# The versions that `make` installs. `make pin` rewrites this file.\n"


def main():
    dry_run = ["install", "--dry-run", "--ignore-installed", "--quiet", "--report", "-", ".[dev]"]
    report = json.loads(subprocess.check_output([sys.executable, "-m", "pip", *dry_run]))
    packages = [item["metadata"] for item in report["install"] if not item["is_direct"]]
    pins = sorted(f"{package['name'].lower()}=={package['version']}\n" for package in packages)
    Path("constraints.txt").write_text(HEADER + "".join(pins))


if __name__ == "__main__":
    main()
