"""The rows that `make bench` times by default: common jobs, whether jaxcube wins them or not."""

ROWS = {
    "flat_quant": {
        "flat_quant": [
            "1x64x64 float16",
            "4096x64x64 float16",
            "4096x64x64 bfloat16",
            "4096x32x48 float16",
            "1024x112x128 float16",
        ],
        "flat_quant_mx": ["4096x64x64 float16"],
        "fake_flat_quant": ["2048x64x64 float32, with gradients"],
    },
    "quantizers": {
        "copy": ["2048x4096 bfloat16"],
        "quantize": [
            "1x4096 bfloat16, int8",
            "2048x4096 bfloat16, int8",
            "2048x4096 bfloat16, mxfp4",
            "2048x4096 bfloat16, int4 (group=128)",
        ],
        "fake_quantize": [
            "1x4096 bfloat16, int8",
            "2048x4096 bfloat16, int8",
            "2048x4096 bfloat16, mxfp4",
        ],
        "quant_matmul": [
            f"{m}x4096x4096 {pair}"
            for pair in ("int8 by int8", "int4 by int4 (group=128)", "mxfp4 by mxfp4")
            for m in (1, 16, 512)
        ],
    },
    "products": {
        "matmul": ["1024x1024x1024 float16"],
        "w4a8_matmul": ["1x4096x4096", "16x4096x4096", "860x4535x5712"],
    },
    "elementwise": {"philox": ["4194304 uint32"], "clamp": ["4194304 float32"]},
    "golden": {
        "jaxcube golden flat-quant": [
            "--shape 4,16,16 --dtype float16",
            "--shape 40960,64,64 --dtype float16",
        ],
        "jaxcube golden matmul": ["--m 1024 --n 2048 --k 2048 --dtype float16"],
        "jaxcube golden philox": ["--count 83886080"],
        "jaxcube compare": ["2048x2048 float16, equal", "1001x4099 float16, all wrong"],
    },
}


def is_headline(area, case):
    return case.device in ("", "xla") and case.work in ROWS[area].get(case.function, ())
