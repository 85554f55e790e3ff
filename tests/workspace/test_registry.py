import os
import shutil

import gto.api
import pytest

from tests import bench
from tests.bench import HOPELESS, command, git, run_here, stages_of, vendimia
from vendimia.data.synthetic import draw_set
from vendimia.errors import UserError
from vendimia.evaluation import comparison
from vendimia.workspace import guard, promotion, pruning
from vendimia.workspace.registry import ROLLED_BACK, Registry


def add_versions(workspace, count):
    registry = Registry(workspace, "leaves")
    for _ in range(count):
        git(workspace, "commit", "--allow-empty", "-m", "More")
        registry.promote(registry.register({}))
    return registry


def test_rollback_walks_back_and_gto_agrees_even_within_one_second(workspace):
    registry = add_versions(workspace, 11)
    for expected in ("v11.0.0", "v10.0.0", "v9.0.0"):
        assert registry.rollback().version == expected
    assert gto.api.show(str(workspace.root), "leaves#prod")[0]["version"] == "v9.0.0"
    registry.promote(registry.find("1"))
    assert Registry(workspace, "leaves").rollback().version == "v9.0.0"
    with pytest.raises(UserError, match="no version '13'"):
        registry.find("13")


def test_a_rollback_is_remembered_after_renumbering_took_the_promotions(workspace):
    registry, held = Registry(workspace, "leaves"), []
    for reason in (ROLLED_BACK, "it is worse"):
        git(workspace, "commit", "--allow-empty", "-m", "More")
        held.append(registry.register({"gate": {"promote": False, "reason": reason}}))
    assert [registry.was_rolled_back(version) for version in held] == [True, False]
    registry.promote(held[0])
    assert not registry.was_rolled_back(held[0])


def test_the_first_champion_cannot_be_rolled_back(trained):
    with pytest.raises(UserError, match="no champion before"):
        Registry(trained, "leaves").rollback()


def test_dvc_artifacts_get_gives_the_champion(trained, tmp_path):
    command("dvc", "artifacts", "get", trained.root, "leaves", "--stage", "prod", "-o", tmp_path / "got")
    assert (tmp_path / "got/bundle.json").read_bytes() == (trained.dataset("leaves").model / "bundle.json").read_bytes()


def test_a_version_records_its_lineage(trained):
    [version] = bench.versions(trained)
    lineage = version["lineage"]
    assert (version["stage"], version["winner"], lineage["settings"]["size"]) == ("prod", "tiny", 32)
    assert all([lineage["data_hash"], lineage["code"], lineage["packages"]["torch"], lineage["base_weights"]["sha256"]])


def test_a_worse_challenger_is_held_and_a_rollback_outlasts_the_next_run(workspace):
    run_here(workspace, *HOPELESS, only="hopeless")
    assert stages_of(workspace) == [("v1.0.0", "prod"), ("v2.0.0", None)]
    assert bench.versions(workspace)[1]["gate"]["reason"].startswith("it is worse")
    vendimia(workspace, "promote", "leaves", "v2")
    run_here(workspace, "seed=1", only="tiny")
    assert stages_of(workspace)[2] == ("v3.0.0", "prod")
    vendimia(workspace, "rollback", "leaves")
    assert "v3.0.0 (tiny) was promoted and later replaced; v2.0.0 is the champion" in vendimia(workspace, "run").stdout
    assert stages_of(workspace) == [("v1.0.0", None), ("v2.0.0", "prod"), ("v3.0.0", None)]


def test_a_renamed_class_waits_for_a_person_or_for_the_rename_setting(workspace, leaves, tmp_path):
    source = shutil.copytree(leaves, tmp_path / "source")
    run_here(workspace, "rename.rot=black rot", source=str(source), name="leaves")
    assert Registry(workspace, "leaves").champion.record["classes"] == ["black rot", "healthy", "mildew"]
    (source / "mildew").rename(source / "oidium")
    run_here(workspace)
    assert "no class 'mildew' any more" in Registry(workspace, "leaves").versions[2].gate["changes"]
    assert len(bench.rows(vendimia(workspace, "manifest", "leaves@v1").stdout)) == 74


def test_the_champion_answers_for_its_training_pictures_with_their_group_left_out(
    workspace, leaves, tmp_path, monkeypatch
):
    seen = []
    monkeypatch.setattr(comparison, "decide", lambda *args, real=comparison.decide: seen.extend(args) or real(*args))
    before = bench.rows(vendimia(workspace, "manifest", "leaves").stdout)
    moved = [row["file"] for row in before if row["split"] == "train"][::6]
    lines = [f"{leaves / r['file']},{r['label']},{'val' if r['file'] in moved else r['split']}" for r in before]
    (tmp_path / "moved.csv").write_text("\n".join(["file,label,split", *lines]))
    run_here(workspace, source=str(tmp_path / "moved.csv"), name="leaves")
    fair = sum(row["split"] == "val" for row in before)
    assert Registry(workspace, "leaves").versions[1].record["metrics"]["val"]["pictures"] == fair + len(moved)
    learnt = {row["hash"] for row in before if row["split"] == "train"}
    answers = [old for old, new in seen[0].usual if new.split == "val"]
    assert (len(answers), {old.cross_validated for old in answers if old.hash in learnt}) == (fair + len(moved), {True})


def test_after_late_groups_the_champions_recipe_is_refitted(workspace, leaves, tmp_path):
    lines = [
        f"{file},{file.parent.name},{file.parent.name}{n // 4}" for n, file in enumerate(sorted(leaves.glob("*/*")))
    ]
    (tmp_path / "grouped.csv").write_text("\n".join(["file,label,group", *lines]))
    run_here(workspace, *HOPELESS, source=str(tmp_path / "grouped.csv"), name="leaves", only="hopeless")
    reason = Registry(workspace, "leaves").versions[1].record["gate"]["reason"]
    assert reason.startswith("it is worse than the recipe of v1.0.0, refitted on today's split")
    assert {row["status"] for row in bench.rows(vendimia(workspace, "manifest", "leaves").stdout)} == {"ok"}


def test_new_thresholds_do_not_undo_a_rollback(workspace):
    run_here(workspace, "seed=1")
    vendimia(workspace, "promote", "leaves", "v2")
    vendimia(workspace, "rollback", "leaves")
    run_here(workspace, "unsure.min_confidence=0.999")
    assert stages_of(workspace) == [("v1.0.0", "prod"), ("v2.0.0", None), ("v3.0.0", None)]


def test_a_threshold_that_is_set_back_takes_effect(workspace):
    for value in (0.999, 0.8):
        run_here(workspace, f"unsure.min_confidence={value}")
    registry = Registry(workspace, "leaves")
    assert (registry.champion.version, registry.champion.identity) == ("v3.0.0", registry.versions[0].identity)
    vendimia(workspace, "rollback", "leaves")
    assert (run_here(workspace), Registry(workspace, "leaves").champion.version) == ([], "v2.0.0")


def test_an_earlier_model_that_an_undo_leads_back_to_is_gated_again(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr("vendimia.evaluation.gate.TIE", 0.05)  # one picture moves two of so few answers
    run_here(workspace, *bench.NEVER_UNSURE)  # or one picture would move the share that is ok by more than a tie
    draw_set(tmp_path / "new", {"healthy": 1}, first=100)
    (tmp_path / "labels.csv").write_text(f"file,label\n{next(tmp_path.glob('new/*/*'))},healthy\n")
    vendimia(workspace, "feedback", "leaves", tmp_path / "labels.csv")
    run_here(workspace)
    assert Registry(workspace, "leaves").champion.version == "v3.0.0"
    vendimia(workspace, "feedback", "leaves", "--undo")
    run_here(workspace)
    _, before, _, after = (registry := Registry(workspace, "leaves")).versions
    assert (registry.champion, after.identity) == (after, before.identity)
    assert after.gate["changes"] == "Since v3.0.0: 1 picture no longer labelled by a person (healthy 1)."
    assert (run_here(workspace), len(stages_of(workspace))) == ([], 4)


def test_a_persons_choice_outlasts_a_way_back_to_an_earlier_model(workspace):
    run_here(workspace, *HOPELESS, only="hopeless")
    run_here(workspace, only="tiny")
    vendimia(workspace, "promote", "leaves", "v2")
    run_here(workspace)
    assert stages_of(workspace) == [("v1.0.0", None), ("v2.0.0", "prod")]


@pytest.mark.parametrize("setting", ["seed=1", "unsure.min_confidence=0.999"])
def test_a_checkout_of_an_earlier_version_registers_nothing(workspace, setting):
    run_here(workspace, setting)
    git(workspace, "switch", "--detach", "leaves@v1.0.0")
    command("dvc", "checkout", cwd=workspace.root)
    assert promotion.registered(workspace, "leaves").version == "v1.0.0"


def test_a_person_promotes_a_finalist_and_the_choice_lasts_until_it_is_retrained(workspace):
    run_here(workspace, *HOPELESS, only="tiny,hopeless")
    assert "trained in full (hopeless, tiny)" in vendimia(workspace, "promote", "leaves", "other", ok=False).stderr
    assert vendimia(workspace, "promote", "leaves", "hopeless").stdout == "leaves@v2.0.0 is the champion.\n"
    assert (run_here(workspace), git(workspace, "status", "--porcelain")) == ([], "")
    assert Registry(workspace, "leaves").champion.record["winner"] == "hopeless"
    run_here(workspace, "seed=1")
    assert Registry(workspace, "leaves").champion.record["winner"] == "tiny"


def test_a_refusal_offers_a_finalist_that_would_pass(workspace, monkeypatch):
    monkeypatch.setattr("vendimia.stages.selection.choose_winner", lambda *args: ("hopeless", ""))
    run_here(workspace, *HOPELESS, only="tiny,hopeless")
    assert "`vendimia promote leaves tiny`" in Registry(workspace, "leaves").versions[1].record["gate"]["reason"]


def test_a_champion_that_cannot_be_fetched_is_an_error(workspace, leaves, tmp_path):
    source = shutil.copytree(leaves, tmp_path / "source")
    draw_set(source, {"rot": 3}, first=100)
    shutil.rmtree(workspace.root / ".dvc/cache")
    with pytest.raises(UserError, match=r"leaves@v1\.0\.0 cannot be fetched"):
        run_here(workspace, source=str(source), name="leaves")
    assert len(Registry(workspace, "leaves").versions) == 1


def test_what_a_killed_writer_left_is_cleared_by_the_next(workspace):
    lock = (workspace.root / "dvc.lock").read_text()
    leftovers = {
        ".vendimia/writing": "",
        ".vendimia/dvc.lock.before": lock,
        "dvc.lock": lock[:100],
        ".dvc/tmp/rwlock": '{"read": {',
        ".git/index.lock": "",
        "runs/leaves/candidates/.tiny.1.partial": "",
    }
    for name, text in leftovers.items():
        (workspace.root / name).write_text(text)
    git(workspace, "tag", "-d", "leaves#prod#1")
    assert "nothing changed" in vendimia(workspace, "run").stdout
    assert [name for name in leftovers if (workspace.root / name).exists()] == ["dvc.lock", ".dvc/tmp/rwlock"]
    assert (workspace.root / "dvc.lock").read_text() == lock
    assert stages_of(workspace) == [("v1.0.0", "prod")]


def test_runs_never_overlap(workspace):
    with guard.exclusive(workspace):
        assert "Another run is using" in vendimia(workspace, "run", ok=False).stderr


def test_pruning_drops_only_unused_caches(workspace):
    old, recent = (next((workspace.cache / kind).iterdir()) for kind in ("features", "weights"))
    os.utime(old, (0, 0))
    pruning.prune(workspace)
    assert (old.exists(), recent.exists()) == (False, True)


def test_cleaning_up_leaves_the_users_files_alone(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("VENDIMIA_CACHE", str(tmp_path))
    (tmp_path / "weights").mkdir()
    mine = [tmp_path / "weights/mine.safetensors", workspace.root / ".thesis.partial"]
    for path in mine:
        path.touch()
        os.utime(path, (0, 0))
    with guard.exclusive(workspace):
        pruning.prune(workspace)
    assert all(path.exists() for path in mine)
