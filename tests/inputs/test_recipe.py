import pytest

from llmc.errors import InputError
from llmc.inputs.options import Override, PassSpec, make_options

CLEAN = """\
model: acme/tiny
targets: [onnx, openvino]
precision: A16W8
shapes: [8t32c, 1t32c]
max_memory: 2GB
overrides:
  "*.v_proj": fp16
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **flags):
        (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
        return make_options(tmp_path / "r.yaml", **flags)

    return load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("\n", "\n\n"),
        ("\n", " \t\n"),
        (": ", ":\t"),
        (" ", "\xa0"),
        ("model", "\ufeff---\nModel"),
        ("fp16\n", "fp16\n---\n"),
        ("A16W8", "a16w8  # eight bits"),
        ("[8t32c, 1t32c]", "8T32C 1t32c"),
        ("[onnx, openvino]", "ONNX,OpenVINO"),
        ("[onnx, openvino]", "\n- onnx\n- openvino"),
        ("max_memory: 2GB", "max-memory: 2 gb"),
        ("max_memory: 2GB", "<<: {max_memory: 2000000000, model: other}\nchunks:"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_other_spellings_give_the_clean_result(load, old, new, encoding):
    assert load(CLEAN.replace(old, new), encoding) == load(CLEAN)


def test_flags_override_the_recipe(load):
    options = load(CLEAN + "verify: true\nchunks: bad", targets="qnn", precision=None, verify=False, chunks=2)
    assert (options.targets, options.precision, options.verify, options.chunks) == (("qnn",), "A16W8", False, 2)
    assert options.overrides == {"*.v_proj": Override(16)}


@pytest.mark.parametrize("revision", ["0123456", "1.10", "12e4567", "2024-01-02", "no"])
def test_text_that_yaml_takes_for_something_else_is_kept(load, revision):
    assert load(f"model: m\nrevision: {revision}").revision == revision


def test_paths_are_relative_to_the_recipe(load, tmp_path):
    (tmp_path / "acme" / "tiny").mkdir(parents=True)
    options = load("""
model: acme/tiny
output: out
calibration: data\\prompts.txt
preformatter: /etc/llama3.json
targets: executorch
delegate: vendor.py:lower
passes:
  - mine.py:Drop
  - pass: package.module:Merge
    options: {adapter: ./lora, glob: acme, scale: 1e-3, layers: [1, 2], strict: yes}
    before: quantize
""")
    assert (options.model, options.output) == (str(tmp_path / "acme/tiny"), tmp_path / "out")
    assert (options.calibration, str(options.preformatter)) == (str(tmp_path / "data/prompts.txt"), "/etc/llama3.json")
    assert options.delegate == f"{tmp_path}/vendor.py:lower"
    settings = {"adapter": str(tmp_path / "lora"), "glob": "acme", "scale": 0.001, "layers": [1, 2], "strict": True}
    assert options.passes == (
        PassSpec(f"{tmp_path}/mine.py:Drop"),
        PassSpec("package.module:Merge", settings, before="quantize"),
    )


def test_names_and_flags_are_not_made_into_paths(load):
    options = load("model: acme/tiny-1.5\ncalibration: general", output="out")
    assert (options.model, options.calibration, str(options.output)) == ("acme/tiny-1.5", "general", "out")


ALIAS_BOMB = "passes:\n- &a0 [x]\n" + "".join(f"- &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
MERGE_BOMB = "passes:\n- &a0 {x: 1}\n" + "".join(f"- &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("precison: int4", "line 2: unknown key 'precison'. Did you mean 'precision'"),
        ("num_chunks: 2", "Did you mean 'chunks'"),
        ("dataset: a.txt", "Did you mean 'calibration'"),
        ("chunks: 1\nchunks: 2", "line 3: the key 'chunks' is repeated from line 2"),
        ("max_size: 1GB\nMax-Size: 2GB", "line 3: the key 'Max-Size' is repeated from line 2"),
        ("overrides:\n  a: 8\n  a: 4", "line 4: the key 'a' is repeated"),
        ("\nprecision: int3", "line 3: precision: 'int3' is not a precision"),
        ("chunks: [1, 2]", "line 2: chunks: Expected one value"),
        ("trust_remote_code: true", "line 2: a recipe cannot allow.*--trust-remote-code"),
        ("overrides:\n  *.v_proj: 8", "line 3: .*in quotes"),
        ("overrides:\n\ta: 8", "line 3: .*not tabs"),
        ("output: 'out\nchunks: 2\n", "line 2: .*quotes"),
        ("chunks:2\njobs: 1", "line 2: .*':'"),
        ("output: \x07", "line 2: .*control character"),
        ("---\nmodel: n", "line 3: a second YAML document"),
        ("output: !!python/name:os.getcwd", "line 2: the tag .* is not allowed"),
        ("passes: [{options: {n: !!int x}}]", "line 2: 'x' is not of the type"),
        ("```", "line 2: .*Remove the ``` lines"),
        ("[a]: 1", "line 2: a key must be a name"),
        ("#" * 300_000, "over the limit of 256.0 kB"),
        ("socs: " + "[" * 5000, "20 levels of nesting"),
        ("socs: [&a x" + ", *a" * 300 + "]", "200 aliases"),
        ("socs: &a [*a]", "contain itself"),
        ("overrides: &a {<<: *a}", "contain itself"),
        (ALIAS_BOMB, "aliases expand past the limit"),
        (MERGE_BOMB, "aliases expand past the limit"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_reported_with_its_file_and_line(load, text, message):
    with pytest.raises(InputError, match=rf"r\.yaml.*{message}"):
        load("model: m\n" + text)


@pytest.mark.parametrize(
    ("text", "message"), [("# nothing", "is empty"), ("- a", "key: value"), ("jobs: 1", "No model")]
)
def test_files_that_are_not_recipes(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_shipped_recipes_are_found_from_anywhere_and_a_file_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "smollm2-135m").mkdir()
    for name in ("smollm2-135m", "SmolLM2-135M.yaml", "recipes/smollm2-135m.yaml"):
        assert make_options(name).precision == "A8W4"
    (tmp_path / "smollm2-135m.yaml").write_text("model: mine")
    assert make_options("smollm2-135m.yaml").model == "mine"
    with pytest.raises(InputError, match="Did you mean 'smollm2-135m'"):
        make_options("smollm-135m")
    with pytest.raises(InputError, match="no recipe file"):
        make_options("elsewhere/smollm2-135m.yaml")


def test_a_calibration_folder_is_found_beside_the_recipe(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "r.yaml").write_text("model: m\ncalibration: data\n")
    assert make_options(tmp_path / "r.yaml").calibration == str(tmp_path / "data")
