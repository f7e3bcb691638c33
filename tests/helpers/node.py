"""Runs an exported module in Node."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

needs_node = pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")


def in_node(code, given=None):
    """What `code` returns, which has `model` from m.mjs, and `given`."""
    Path("given.json").write_text(json.dumps(given))
    script = f"""import {{ load }} from "./m.mjs"; import fs from "node:fs";
        const model = await load(), given = JSON.parse(fs.readFileSync("given.json"));
        const lists = (_, value) => (ArrayBuffer.isView(value) ? [...value] : value);
        fs.writeFileSync("found.json", JSON.stringify(await (async () => {{ {code} }})(), lists));"""
    subprocess.run(["node", "--input-type=module", "-e", script], check=True)
    return json.loads(Path("found.json").read_text())
