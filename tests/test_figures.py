"""The command that rewrites the docs' tables."""

from support import ROOT, python

from benchmarks.figures import END, around, find_sections


def test_each_section_of_the_docs_names_a_benchmark_and_ends():
    sections = find_sections(ROOT)
    assert len(sections) > 10
    for section in sections:
        assert (ROOT / "benchmarks" / f"{section.command.split()[0]}.py").exists()
        around(section)


def test_only_the_chosen_tables_change_and_a_failure_keeps_its_own(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    (tmp_path / "benchmarks/__init__.py").touch()
    (tmp_path / "benchmarks/echo.py").write_text("import sys; print(*sys.argv[1:])")
    (tmp_path / "benchmarks/broken.py").write_text("print('half'); raise SystemExit(1)")
    blocks = [
        f"Prose.\n<!-- figures: {c} -->\nold\n{END}\n" for c in ("echo a", "broken", "echo b")
    ]
    page = tmp_path / "README.md"
    page.write_text("".join(blocks))
    command = "-m", "benchmarks.figures", "--root", tmp_path
    assert python(*command, "broken", "b", cwd=ROOT, check=False).returncode == 1
    new = blocks[2].replace("old", "\n```sh\npython -m benchmarks.echo b\n```\n\nb\n")
    assert page.read_text() == blocks[0] + blocks[1] + new
    assert "no command has" in python(*command, "c", cwd=ROOT, check=False).stderr
