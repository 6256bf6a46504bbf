"""A small repository with the layout of ops-math and ops-transformer, and the quirks of their installers.

The identifiers, paths and quirks follow hicann/ops-math, hicann/ops-transformer and the install.sh of
vllm-project/vllm-ascend 182b75ea. The code is our own. Its build.sh compiles the operator's sources with g++
and runs them, so the installed kernel.o holds the values that the edited code really has.
"""

import subprocess

BUILD_SH = r"""
set -eu
soc=ascend910b vendor=custom root=math
for option; do case $option in
    --soc=*) soc=${option#*=} ;;
    --vendor_name=*) vendor=${option#*=} ;;
    --ops=*) op=${option#*=} ;;
    --experimental) root=experimental/math ;;
    --pkg | -j*) ;;
    *) echo "[ERROR] Invalid option $option"; exit 1 ;;
esac; done
suffix=math out=build_out arch=arch22
if [ -d attention/$op ]; then root=attention suffix=transformer out=build; fi
if [ $soc = ascend950 ]; then arch=arch35; fi
test -d third_party/opbase || { echo "fatal: unable to download opbase"; exit 1; }
echo pinned > third_party/opbase/HEAD
rm -rf build_out; mkdir -p build build_out
{
    printf '#include <cstdint>\n#include <cstdio>\n'
    find $root/$op -name '*.h' -path "*/$arch/*" -o -name '*.cpp' | sort -r | sed 's/.*/#include "&"/'
} > build/all.cpp
g++ -I. -D${arch^^} build/all.cpp -o build/values
cat - install.sh > $out/cann-ops-$suffix-${vendor}_linux-$(uname -m).run <<END
name=${vendor}_$suffix op=$op soc=$soc values='$(build/values)'
END
"""

INSTALL_SH = r"""
for option; do case $option in --install-path=*) path=${option#*=} ;; esac; done
if [ -n "$path" ]; then
    [[ $path = /* && -d $(dirname $path) ]] || { echo "[ERROR] bad install path"; exit 1; }
else
    path=${ASCEND_CUSTOM_OPP_PATH:-$ASCEND_OPP_PATH}
    mkdir -p $path/vendors; echo load_priority=$name > $path/vendors/config.ini
fi
tbe=op_impl/ai_core/tbe
for file in op_api/lib/libcust_opapi.so $tbe/op_tiling/lib/linux/$(uname -m)/libcust_opmaster_rt2.0.so \
    $tbe/kernel/$soc/$op/kernel.o; do
    mkdir -p $(dirname $path/vendors/$name/$file); echo "$values" > $path/vendors/$name/$file
done
echo SUCCESS
"""

SIMD = {
    "math/polar/op_kernel/arch35/polar_dag.h": "constexpr uint32_t POLAR_TAIL_THREAD_NUM = 1024;\n",
    "math/polar/op_host/arch35/polar_tiling.cpp": """
struct Base {
    void DoTiling(int64_t extraSize = 0, int64_t extraBufferNum = 0, bool preferMultiCore = false) {
        printf("simd %ld %ld %d", extraSize, extraBufferNum, preferMultiCore);
    }
};
int main() {
    Base brcBaseTiling;
    // brcBaseTiling.DoTiling() sets the key.
    brcBaseTiling.DoTiling();
}
""",
}
SIMT = {
    "math/polar/op_kernel/arch35/polar_simt.h": "/* 线程数: POLAR_THREAD_DIM = 1024; */\r\n"
    "constexpr int32_t POLAR_THREAD_DIM = 1024;\r\nconstexpr bool IS_FULL = POLAR_THREAD_DIM == 2048;\r\n",
    "math/polar/op_host/arch35/polar_tiling.cpp": 'int main() { printf("simt %d", POLAR_THREAD_DIM); }\n',
}
_ATTENTION_HOST = """
struct Tiling { uint32_t sInnerSize_ = 0; void CalcInnerSize(uint32_t s2Size); };
void Tiling::CalcInnerSize(uint32_t s2Size)
{
    // sInnerSize_ = 512 by default
    sInnerSize_ = 512;
    if (s2Size <= 64) {
        sInnerSize_ = 32;
    } else if (s2Size <= 128) {
        sInnerSize_ = 64;
    }
    if (sInnerSize_ > s2Size) {
        sInnerSize_ = s2Size;
    }
}
int main() {
    Tiling tiling;
    for (uint32_t keys = 64; keys < 9000; keys *= 128)
        tiling.CalcInnerSize(keys), printf("%u ", tiling.sInnerSize_);
}
"""
_INDEXER_KERNEL = """
static constexpr uint32_t S1_BASE_SIZE = 4;
static constexpr uint32_t S1_BASE_SIZE_SMALL = 2;
struct { bool splitMFlag; uint32_t gSize = 64, tSize = 100; } constInfo;
"""
OTHERS = {
    "experimental/math/polar/op_host/polar_tiling.cpp": """
static constexpr uint32_t POLAR_TILE_LEN = 2048;
static constexpr uint32_t MIN_PER_CORE = 2048;
int main() { printf("%u %u", POLAR_TILE_LEN, MIN_PER_CORE); }
""",
    "attention/lightning_indexer/op_kernel/arch35/lightning_indexer_kernel_arch35.h": _INDEXER_KERNEL
    + """int main() {
    constInfo.splitMFlag = (constInfo.gSize == 64);
    printf("%u %d", S1_BASE_SIZE, constInfo.splitMFlag == true);
}
""",
    "attention/quant_lightning_indexer/op_kernel/arch35/quant_lightning_indexer_kernel.h": _INDEXER_KERNEL
    + 'int main() { printf("%u", constInfo.tSize <= 64 ? S1_BASE_SIZE / 2 : S1_BASE_SIZE); }\n',
    **{
        f"attention/{name}/op_host/{name}_tiling.cpp": _ATTENTION_HOST
        for name in ("sparse_flash_attention", "kv_quant_sparse_flash_attention")
    },
    "build.sh": BUILD_SH,
    "install.sh": INSTALL_SH,
}


def make_checkout(folder):
    """Commit the SIMD polar and then the SIMT one, with tags named after upstream's two commits."""

    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)

    folder.mkdir()
    git("init")
    for tag, polar in (("4a522bf2", SIMD), ("e8adaac5", SIMT)):
        git("rm", "-r", "--ignore-unmatch", "math")
        for name, text in (OTHERS | polar).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode("gbk"))
        git("add", ".")
        git("commit", "-m", tag)
        git("tag", tag)
    (folder / "third_party/opbase").mkdir(parents=True)
    return folder
