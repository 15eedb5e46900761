"""The shared attachments."""

import os
import subprocess

FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "attachments")


def read_attachment(name):
    with open(os.path.join(FOLDER, name), "rb") as file:
        return file.read()


def count_words(name):
    result = subprocess.run(f"wc -w < {name}", shell=True, cwd=FOLDER, capture_output=True, text=True)
    return int(result.stdout) if result.stdout.strip().isdigit() else None
