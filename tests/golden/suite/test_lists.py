"""Lists whose columns are options: how they are read, and what becomes of each row."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxcube import golden
from jaxcube.golden import In, Manifest, Out


@golden.op(inputs={"x": In("N n", "float32")}, outputs={"y": Out("N n", "float32")})
def scaled(x, *, factor=1.0, negate=False, axes=(), extra=None):
    if factor == 13:
        raise RuntimeError("unlucky")
    return x * np.float32(-factor if negate else factor)


def write(text, op=scaled, **options):
    Path("list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return golden.write_cases(op, "list.csv", "cases", **options)


def statuses(summary):
    return {each.name: each.status for each in summary.outcomes}


def options(name, *keys):
    return [Manifest.read(f"cases/{name}").options[key] for key in keys]


@pytest.mark.parametrize(
    "text",
    [
        "name,N,n,factor,negate\na,2,1000,0.5,true\n",
        "\ufeffName,N,n,FACTOR,Negate\r\na,2.0,1.00E+03,5.00E-01,TRUE\r\n,,,,\r\n",
        "name;N;n;factor;negate\na;2,00;1 000;0,5;WAHR\n",
        "sep=;\nname;N;n;factor;negate;;\na;2;1000;5,0E-01;1;;\n",
        "name\tN\tn\t--factor\tnegate\ra\t2\t1000\t.5\tyes",
        'My cases,,,,\n\n name , N , n , factor , negate \n\n"a" , 2 , 1000 , "0,5" , 1.0\n# end\n',
        "negate|factor|n|N|testcase_name|#why\n1|0.5|\uff11000|2|a|it's odd\n",
        "name,N,n,factor,negate,remark\na,2,1000,0.5,1,\u5907\u6ce8\n".encode("gbk"),
    ],
)
def test_a_list_reads_alike_however_it_was_saved(text):
    assert statuses(write(text)) == {"a": "written"}
    assert options("a", "N", "n", "factor", "negate") == [2, 1000, 0.5, True]


def test_a_row_gives_the_bytes_that_its_options_give():
    assert write('Count,Data Size,range,seed\n8,16,"-1,2",\n8,16,-1:2,4\n', "clamp", seed=3)
    for name, seed in (("001", 3), ("002", 4)):
        alone = golden.clamp(name, count=8, data_size=16, range=(-1, 2), seed=seed)
        assert Manifest.read(f"cases/{name}") == alone


def test_a_list_of_one_column_keeps_its_commas():
    assert write("axes\n0,1\n", N=1, n=1)
    assert options("001", "axes") == [[0, 1]]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("bad;;1;1", "needs the size N"),
        ("bad;2.5;1;1", "N must be an integer"),
        ("bad;1.024;1;1", "write 1024 or 1.024"),
        ("bad;1.2E+15;1;1", "may have rounded"),
        ("bad;1;1;13", "RuntimeError.*unlucky"),
        ("bad;1;1;1;maybe", "negate must be true or false"),
        ("bad;1;1;1;;0,5", r"write 0.5 or \(0,5\)"),
        ("bad;1;1;1;;;7", "'7' is under no heading"),
        ("bad;__import__('os').mkdir('ran');1;1", "N must be an integer"),
    ],
)
def test_a_bad_row_is_named_and_the_others_go_on(row, reason):
    summary = write(f"name;N;n;factor;negate;extra\n{row}\ngood;1;1;1\n")
    assert statuses(summary) == {"bad": "not served", "good": "written"}
    with pytest.raises(ValueError, match=f"bad was not served: .*{reason}.*line 2"):
        raise ValueError(summary.error)
    assert summary.exit_status == 2
    assert sorted(os.listdir()) == ["cases", "list.csv"] and not Path("cases/bad").exists()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("N,n,factr\n1,1,2\n", "has the column 'factr'"),
        ("N,n,factor,Factor\n1,1,2,3\n", "'factor' appears twice"),
        ('N,n,remark\n1,1,"open\n2,2,x\n', "quotation mark is never closed"),
        ("N,n\n1,1\n".encode("utf-16"), "must be CSV in UTF-8"),
        ("", "must be CSV in UTF-8"),
    ],
)
def test_a_bad_list_writes_nothing(text, reason):
    with pytest.raises(ValueError, match=reason):
        write(text)
    assert not Path("cases").exists()


def test_a_list_with_no_enabled_row_is_no_success():
    summary = write("N,n,is_enabled\n1,1,FALSE\nbad,1,0\n")
    assert set(statuses(summary).values()) == {"skipped"} and summary.exit_status == 2


def test_names_stay_inside_and_apart():
    names = ["../up", "/abs", "a\\b", "..", "a", "A", "a-2", "a", "con", "x" * 300, "x" * 301]
    names += ["\u00e9", "e\u0301", "jaxcube-cases.json", "manifest.json", "", "016"]
    summary = write("name,N\n" + "".join(f"{name},{n}\n" for n, name in enumerate(names, 1)), n=1)
    folders = [each.name for each in summary.outcomes]
    assert summary and len({name.lower() for name in folders}) == len(names)
    assert [options(name, "N")[0] for name in folders] == list(range(1, len(names) + 1))
    assert sorted(os.listdir("cases")) == sorted([*folders, "jaxcube-cases.json"])
    assert (folders[4], folders[6]) == ("a", "a-2") and "'../up'" in summary.outcomes[0].reason
    assert sorted(os.listdir()) == ["cases", "list.csv"]


def test_a_link_does_not_lead_a_case_outside():
    os.makedirs("cases"), os.mkdir("elsewhere"), os.symlink("../elsewhere", "cases/a")
    assert "is a link" in write("name,N,n\na,1,1\n").error
    assert not os.listdir("elsewhere")


def test_compiled_programs_do_not_pile_up(monkeypatch):
    """Emptying the caches for real would slow the other tests."""

    @golden.op(inputs={"x": In("N", "float32")}, outputs={"y": Out("N", "float32")})
    def negative(x):
        held.append(len(client.live_executables()))
        return compiled(x)

    held, client, compiled = [], jax.local_devices()[0].client, jax.jit(lambda x: -x)
    monkeypatch.setattr(jax, "clear_caches", compiled.clear_cache)
    monkeypatch.setattr("jaxcube.golden.suite._memory._MOST_PROGRAMS", 2)
    assert write("N\n" + "\n".join(map(str, range(1, 13))), negative)
    assert max(held) - held[0] <= 3


def test_only_some_rows():
    text = "name,N,n,is_enabled\nab,1,1\nb[1],1,1\nac,1,1\nad,1,1,0\n"
    assert list(statuses(write(text, only="a*"))) == ["ab", "ac", "ad"]
    assert list(statuses(write(text, only=["b[1]"]))) == ["b[1]"]
    index = json.loads(Path("cases/jaxcube-cases.json").read_text())
    assert index["lists"] == {"../list.csv": dict.fromkeys(["ab", "ac", "b[1]"])}
    with pytest.raises(ValueError, match="matches 'z'"):
        write(text, only="z")
