import dataclasses
import re

import pytest

from jaxcube.tiling import PlatformInfo, SocVersion, plan


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("Ascend910B2", ["910B2", "ascend910b2", "Ascend 910B2", " 910b2 "]),
        ("Ascend950", ["950", "910_95", "Ascend910_95"]),
        ("Ascend910B4-1", ["910b4-1"]),
        ("Ascend910_9391", ["910_9391"]),
    ],
)
def test_spellings(name, spellings):
    assert {PlatformInfo.named(s).soc_version for s in spellings} == {name}


def test_vague_names_list_the_chips():
    with pytest.raises(ValueError, match=r"ambiguous.*910B-gen1, 910B1, 910B2"):
        PlatformInfo.named("910B")
    with pytest.raises(ValueError, match=r"unknown chip 'H100'.*910A.*950"):
        PlatformInfo.named("H100")


def test_the_table_agrees_with_the_vendors_files(shared_json):
    rows = shared_json("platforms.json")["platforms"]
    assert len(rows) == len({*PlatformInfo.names()} - {"Ascend310P5", "Ascend310P7"})
    for row in rows:
        chip = PlatformInfo.named(row["name"] + "-gen1" * (row["name"] == "Ascend910B"))
        sizes, usable = row["physical_bytes"], row["get_core_mem_size"]
        for buffer in ("l1", "l0a", "l0b", "l0c", "ub", "l2", "fixpipe"):
            assert getattr(chip, f"{buffer}_size") == sizes[buffer]
        assert chip.bt_size == sizes["bias_table"]
        assert (chip.usable_l1_size, chip.usable_ub_size) == (usable["l1"], usable["ub"])
        assert (chip.cube_cores, chip.vector_cores) == (row["core_num_aic"], row["core_num_aiv"])
        assert chip.clock_mhz == row["cube_freq_mhz"]
        assert chip.hf32_mantissa_bits == row["hf32_mantissa_bits"]
        for rate in ("ddr_rate", "l2_read_rate", "l2_write_rate"):
            assert getattr(chip, rate) == row["ini_rates_bytes_per_cycle"][rate]
        inputs = {dtype.name.split("_")[0] for dtype in chip.matmul_dtypes}
        assert inputs == row["macs_per_cycle_per_core"].keys() - {"hf32", "mxfp4"}


@pytest.mark.parametrize(("name", "mhz"), [("Ascend310P5", 800), ("Ascend310P7", 550)])
def test_the_slower_310ps_differ_in_their_clocks(name, mhz):
    like = dataclasses.replace(PlatformInfo.named("310P3"), soc_version=name, clock_mhz=mhz)
    assert PlatformInfo.named(name) == like


@pytest.mark.parametrize("name", ["Ascend910_55", "Ascend910_5591", "910C"])
def test_a_name_is_not_a_910_for_starting_like_one(name):
    sizes = (4096,) * 5
    with pytest.raises(ValueError, match="no family that jaxcube models"):
        PlatformInfo(name, *sizes)
    assert PlatformInfo(name, *sizes, family="950").family == "950"


@pytest.mark.parametrize(
    ("short_name", "family"),
    [
        *[("Ascend910", "910"), ("Ascend910_93", "910B"), ("Ascend910_95", "950")],
        *[("Ascend950", "950"), ("Ascend310P", "310P"), ("Ascend310B", "310B")],
        *(
            (f"Ascend{name}", None)
            for name in ("910_55", "910_96", "910BX", "310", "310PX", "9500")
        ),
    ],
)
def test_the_short_name_of_an_ini_is_matched_whole(ini_text, tmp_path, short_name, family):
    (tmp_path / "a.ini").write_text(ini_text.replace("=Ascend910B\n", f"={short_name}\n"), "utf-8")
    if family:
        assert PlatformInfo.from_ini(tmp_path / "a.ini").family == family
    else:
        with pytest.raises(ValueError, match=f"'{short_name}' is not a family that jaxcube models"):
            PlatformInfo.from_ini(tmp_path / "a.ini")


@pytest.mark.parametrize(
    ("name", "family", "cores"),
    [
        *[("toy", "910B", 24), ("Ascend910B4", "910B", 20), (SocVersion.ASCEND310P, "310P", 8)],
        *[(SocVersion.ASCEND910, "910", 32), ("910A, halved", "910", 32), ("910B9", "910B", 24)],
        *[("Ascend910_9599", "950", 32), ("Ascend910_9399", "910B", 24), ("310B9", "310B", 1)],
    ],
)
def test_a_hand_made_platform_is_used_as_given(name, family, cores):
    chip = PlatformInfo(name, 4096, 2048, 2048, 2048, 1024)
    assert (chip.family, chip.cube_cores, chip.usable_l1_size) == (family, cores, 4096)
    assert len({chip, dataclasses.replace(chip), dataclasses.replace(chip, l1_size=512)}) == 2


@pytest.mark.parametrize(
    "change",
    [{"l1_size": 0}, {"l0a_size": None}, {"ub_size": 1.5}, {"cube_cores": 10**6}, {"family": "x"}],
)
def test_nonsense_is_refused(change):
    with pytest.raises((ValueError, TypeError), match=next(iter(change))):
        dataclasses.replace(PlatformInfo.named("910B2"), **change)


def test_ini_as_windows_saves_it(ini_text, tmp_path):
    path = tmp_path / "我的 chip.ini"
    path.write_bytes(ini_text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert PlatformInfo.from_ini(path) == PlatformInfo.named("910B3")


def test_ini_indented_and_with_comments_in_gbk(ini_text, tmp_path):
    text = ini_text.replace("memory_size=\n", "bare_key\n").replace("\nl", "\n    l")
    (tmp_path / "a.ini").write_bytes(text.encode("gbk"))
    assert PlatformInfo.from_ini(tmp_path / "a.ini") == PlatformInfo.named("910B3")


def test_one_call_takes_a_name_a_file_or_a_platform(ini_text, tmp_path):
    path, chip = tmp_path / "a.INI", PlatformInfo.named("910B3")
    path.write_text(ini_text, "utf-8")
    assert {PlatformInfo.of(given) for given in ("910b3", path, str(path), chip)} == {chip}
    assert plan(512, 512, 512, platform=path) == plan(512, 512, 512, platform=chip)
    with pytest.raises(TypeError, match=r"a name, an \.ini file or a PlatformInfo, got 910"):
        PlatformInfo.of(910)


def test_ini_with_quoted_values(ini_text, tmp_path):
    (tmp_path / "a.ini").write_text(re.sub(r"(?m)=(\S+)$", r'="\1"', ini_text), "utf-8")
    assert PlatformInfo.from_ini(tmp_path / "a.ini") == PlatformInfo.named("910B3")


def test_the_short_name_tells_the_first_generation_910b(ini_text, tmp_path):
    text = ini_text.replace("=Ascend910B\n", "=Ascend910\n").replace("910B3", "910B")
    (tmp_path / "a.ini").write_text(text.replace("CubeCore,VectorCore", "AICore"), "utf-8")
    chip = PlatformInfo.from_ini(tmp_path / "a.ini")
    assert (chip.family, chip.vector_cores, chip.reserved_size) == ("910", 20, 0)
    assert chip.l1_to_l0a_rate == 512


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("l0_c_size=131072\n", "", r"l0_c_size is missing from the section \[AICoreSpec\]"),
        ("=196608", "=192K", "ub_size .* whole number, got '192K'"),
        ("=Ascend910B\n", "=Kirin\n", "'Kirin'"),
        ("[version]\n", "", "no section headers"),
        ("cube_core_cnt=20", "cube_core_cnt=1025", "cube_cores must be .* at most 1024"),
        ("=196608", "=4294967296", "ub_size must be .* at most 2147483647"),
        pytest.param("# ", " " * 2**20, "more than 1 MiB", id="large"),
    ],
)
def test_a_bad_ini_names_the_cause(ini_text, tmp_path, old, new, message):
    (tmp_path / "bad.ini").write_text(ini_text.replace(old, new), "utf-8")
    with pytest.raises(ValueError, match=f"bad.ini: .*{message}"):
        PlatformInfo.from_ini(tmp_path / "bad.ini")
