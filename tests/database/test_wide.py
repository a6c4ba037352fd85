"""A workspace of thousands of tensors."""

import tensorwell as tw


def test_every_version_keeps_its_own_tensors(tmp_path):
    db = tw.open(tmp_path / "wide.tw", mode="a")
    db.create_dimension("rows")
    names = [f"c{number}" for number in range(1500)]
    with db.transaction():
        for name in names:
            db.create_tensor(name, "int32", ("rows",))
    db.append("rows", {name: [number] for number, name in enumerate(names)})
    full = db.version
    for number in range(120):
        db[names[number]][0] = -1
    db.create_tensor("late", "int32", ("rows",))
    db.move("c0", "first")
    del db["c1"]
    for handle in (db, tw.open(tmp_path / "wide.tw")):
        assert list(handle) == [*names[2:], "late", "first"]
        assert [handle[name][0] for name in ("first", "c119", "c120")] == [-1, -1, 120]
        assert list(handle.at(full)) == names
        assert handle.at(full)["c119"][0] == 119
    db.restore(full + 5)
    assert [db[name][0] for name in ("c4", "c5")] == [-1, 5]
    db.verify()
