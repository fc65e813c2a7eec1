"""Installs the servers that tests start, where apt-get may be run. Elsewhere, says what is missing."""

import os
import shutil
import subprocess

from tests.support.servers import PACKAGES, MissingProgram, find_program


def missing_packages():
    missing = []
    for program, package in PACKAGES.items():
        try:
            find_program(program)
        except MissingProgram:
            missing.append(package)
    return missing


def apt_get_command():
    """How to run apt-get without being asked for a password, or None."""
    if not shutil.which("apt-get"):
        return None
    command = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet", "--yes"]
    if os.geteuid() == 0:
        return command
    if shutil.which("sudo") and subprocess.run(["sudo", "-n", "true"], capture_output=True).returncode == 0:
        return ["sudo", "-n", *command]
    return None


def main():
    if (missing := missing_packages()) and (apt_get := apt_get_command()):
        print(f"Installing {', '.join(missing)} with apt-get.", flush=True)
        subprocess.run([*apt_get, "update"])
        subprocess.run([*apt_get, "install", "--no-install-recommends", *missing])
    if missing := missing_packages():
        print(f"Could not install {', '.join(missing)}: what needs them is skipped, or fails under CI=true.")


if __name__ == "__main__":
    main()
