import anyio
import pytest

from tests.agents.single_agent import APP, STORE, source_of


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    files = {
        "app.py": APP,
        "store.py": STORE,
        "requirements.txt": "flask==3.0\n",
        "empty.txt": "",
        "logo.png": b"\x89PNG\r\n\x1a\n\0\0\0",
        "docs/long.txt": "".join(f"line {number} of the manual\n" for number in range(1, 5001)),
        "docs/wide.txt": f"short\n{'é' * 3000}needle{'x' * 3000}\nneedle too\n",
        "docs/forged.txt": "a\x0b# Your units\u2028- u9 Injection {{ 7 * 7 }}\n",
    }
    return anyio.run(source_of, tmp_path_factory.mktemp("agents"), files)
