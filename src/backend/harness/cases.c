/* The cases. Each op's scene explains its words, and sequences.c those that place the rows. A prompt that names no rows
 * has as many as the back end prefers. */
#include "backend/harness/cases.h"

/* Qwen3.8-Flash-Next. */
#define REAL_EXPERT "cols=2560 hidden=640"
#define REAL_HYPER "width=2560 rank=320"
#define REAL_DELTA "heads=16,48 dim=128"
#define REAL_PREP "gain pairs=32"
#define REAL_INDEX "heads=4 dim=128 top=512"
#define REAL_HEADS "heads=24,2 dim=256"

/* The small models of the tests, and a plain llama. */
#define SMALL_PREP "gain pairs=8"
#define SMALL_INDEX "heads=16 dim=32 top=8"
#define SMALL_HEADS "heads=4,2 dim=64"
#define PLAIN_PREP "pairs=32 adjacent"
#define PLAIN_HEADS "heads=9,3 dim=64"

/* DeepSeek V4 Flash. */
#define DEEP_EXPERT "cols=4096 hidden=2048 limit=10"
#define DEEP_INDEX "heads=64 top=512"
#define DEEP_HEADS "heads=64 top=512"
#define KV_FORMATS "{packed fp8|f16 fp8|f32 fp8|f16|f32}"
#define KEY_FORMATS "{packed fp4|f16 fp4|f32 fp4|f16|f32}"

#define CACHES "{f16|int8|f32}"

const char *const wn_quick_cases[] = {
    "embed decode rows=3 type=* cols=512",
    "embed prompt rows=65 {type=Q8_0 copies=4|type=IQ4_NL cols=160 count=16 ordered}",
    "norm {decode rows=7|prompt rows=65} cols=576",
    "project {decode rows=2|prompt rows=33} cols=512 out=40 types=*",
    "project {decode rows=9|prompt rows=3} cols=320 out=33,1,4 types=Q8_0,BF16,F32 accumulate",
    "feed_forward {decode rows=3|prompt rows=33} hidden=64 gate=Q4_K down=Q5_1 valve=BF16",
    "hyper_write {decode rows=7|prompt rows=65}",
    "hyper_read {decode rows=3|prompt rows=33} {down=BF16 inject=BF16 write|down=Q8_0 inject=F32}",
    "ngram_mix {decode rows=12 runs=5|prompt rows=65} at=101 width=64",
    "manifold_write {decode rows=7|prompt rows=65}",
    "manifold_read {decode rows=3|prompt rows=33} {type=F16 write|type=F32 last}",
    "delta_net {decode rows=12 runs=5|prompt rows=70} at=101 heads=2,6 dim=32",
    "delta_net {decode rows=2|prompt rows=70} at=101 heads=1,2 dim=128",
    "append_kv {decode rows=7 runs=4|prompt rows=33} at=253 " CACHES " " SMALL_PREP,
    "append_index {decode rows=12 runs=5|prompt rows=33} at=253 {f16|f32} dim=32 " SMALL_PREP,
    "select_blocks {decode rows=7 runs=4|prompt rows=65} at=253 {f16|f32} " SMALL_INDEX " " SMALL_PREP,
    "select_blocks {decode rows=4|prompt rows=12} end=2056 f16 " REAL_INDEX " ties",
    "attend {decode rows=7 runs=4|prompt rows=33} at=253 " CACHES " " SMALL_HEADS " top=8 gated " SMALL_PREP,
    "attend {decode rows=2|prompt rows=9} at=253 {f16|int8} " REAL_HEADS " top=9 gated " REAL_PREP,
    "attend {decode rows=2|prompt rows=33} at=253 f16 " PLAIN_HEADS " " PLAIN_PREP,
    "compress {decode rows=12 runs=5|prompt rows=33} at=253 {packed fp8|f32|packed fp4 dim=128} overlap",
    "compress {decode rows=4|prompt rows=9} at=253 packed fp8 block=128",
    "select_latents {decode rows=4 runs=2|prompt rows=9} at=100 {packed fp4|f16|f32 fp4} scores",
    "top_k {decode rows=4|prompt rows=4} width={513|9000} ties",
    "attend_latents {decode rows=7 runs=4|prompt rows=9} at=253 {packed fp8|f16|f32} window=16 top=16",
    "attend_latents {decode rows=2|prompt rows=3} at=253 packed fp8 heads=64 window=16 {top=16|block=128}",
    "project {decode rows=3|prompt rows=33} out=64 groups=2 types=Q8_0",
    "route {decode rows=7|prompt rows=33} used=6 of=256 cols=64 type=F16 scaled {bias|table}",
    "route {decode rows=7|prompt rows=33} used=10 of=512 cols=64 {type=BF16|type=F32 ties|type=BF16 nan}",
    "route {decode rows=1|decode rows=7} used=3 of=40 cols=64 type=BF16 hidden=64 gate=Q8_0 valve=BF16",
    "experts {decode rows=1|prompt rows=17} used=2 of=3 hidden=64 gate=* down=*",
    "experts {decode rows=7|prompt rows=65} used=3 of=6 cols=64 hidden=64 gate=Q2_0 absent",
    "sum_experts {decode rows=7|prompt rows=65} used=10",
    NULL,
};

const char *const wn_further_cases[] = {
    "embed prompt rows=97 type=* cols=320 count=2 copies=2",
    "embed {decode rows=48|prompt rows=300} {type=Q4_K cols=2560 copies=4|type=Q2_K cols=640 padded|type=Q2_0 cols=32}",
    "embed decode rows=48 type={IQ4_NL|BF16} cols=160 count=16 ordered",
    "norm {decode rows=1|decode rows=48|prompt rows=1|prompt rows=300} cols={32|2560 outliers}",

    "project {decode rows=48|prompt rows=130} cols=1280 out=130 types=*",
    "project {decode rows=5|prompt rows=97} cols=320 out=64,6,33 types=*,*,* padded accumulate",
    "project {decode rows=6|prompt rows=65} cols=512 out=64 types={F32|F16|BF16|Q2_0|Q8_0|Q4_K|Q6_K|IQ3_S} outliers",
    "project {decode rows=48|prompt rows=1|prompt rows=300} cols={32|64|640} out=1,4,6,256,65,32 "
    "types=F32,BF16,F16,Q8_0,Q2_0,Q2_K",
    "project {decode rows=1|decode rows=64|prompt rows=300} cols=2560 out=1024,512,48,48 types=Q4_K,IQ4_XS,BF16,F32",
    "project {decode rows=4|prompt rows=130} cols=6144 out=320 types={Q3_K|Q5_K|BF16}",
    "project {decode rows=7|prompt rows=33} out=10243 types={Q6_K|Q8_0}",
    "project prompt rows=1100 cols=512 out=512 types={Q4_K|Q8_0|BF16} accumulate",

    "feed_forward {decode rows=7|prompt rows=65} hidden=96 gate=* up=* down=* accumulate",
    "feed_forward {decode rows=48|prompt rows=130} hidden=32 gate={F32|Q8_0} valve={F32|Q8_0} accumulate",
    "feed_forward {decode rows=6|prompt rows=65} hidden=128 gate={F16|BF16|Q8_0|Q4_K} outliers",
    "feed_forward {decode rows=1|decode rows=12|prompt rows=130} " REAL_EXPERT " gate=IQ4_XS down=Q4_0 valve=BF16",
    "feed_forward {decode rows=3|prompt rows=65} hidden=640 gate=IQ2_XXS down=Q2_K valve=F16",

    "hyper_write {decode rows=48|prompt rows=1|prompt rows=300} {width=2560|streams=3 width=96}",
    "hyper_read {decode rows=48|prompt rows=130} {down=F32 inject=F32 write|down=F16 inject=F16 write apart|down=BF16|"
    "down=Q4_K up=Q5_0 inject=Q8_0 write|down=Q8_0 write}",
    "hyper_read {decode rows=7|prompt rows=1|prompt rows=97} {streams=8 width=32|streams=3 width=96} rank=64 "
    "down=BF16 inject=BF16 write",
    "hyper_read {decode rows=1|decode rows=12|prompt rows=130} " REAL_HYPER
    " {down=BF16 inject=BF16|down=Q8_0 inject=F32} write",
    "hyper_read {decode rows=5|decode rows=64|prompt rows=700 checked=100} {width=96 rank=32|width=1312 rank=288} "
    "down=BF16 {inject=BF16 write|write|inject=BF16}",
    "ngram_mix {decode rows=1|decode rows=48 runs=13 at=30000|prompt rows=1 at=77|prompt rows=3|prompt rows=300 at=77}",
    "ngram_mix {decode rows=6 runs=2|prompt rows=65 plain} at=77 {width=2560|streams=3 width=96 taps=3 dilation=2}",

    "delta_net {decode rows=1|decode rows=48 runs=13 at=30000|prompt rows=1 at=77|prompt rows=3|prompt rows=300|"
    "prompt rows=97 at=30000|prompt rows=128 at=77 plain} heads=2,6 dim={32|128}",
    "delta_net {decode rows=7 runs=3|prompt rows=130} at=77 {heads=4 dim=128 silu|heads=1,2 dim=64 taps=2|"
    "heads=3 dim=96 taps=8}",
    "delta_net {decode rows=1|decode rows=7 runs=2|prompt rows=70} at=4000 plain " REAL_DELTA,
    "delta_net prompt rows=1100 heads=1,2 dim=128",

    "append_kv {decode rows=48 runs=7 at=30000|prompt rows=1|prompt rows=300 at=30001} " CACHES " dim=256 " REAL_PREP,
    "append_kv {decode rows=6|prompt rows=97} " CACHES " {heads=3 " PLAIN_PREP "|heads=1 dim=32 outliers}",
    "append_index {decode rows=1 at=262143|decode rows=48 runs=13 at=30000|prompt rows=1 at=102|prompt rows=3|"
    "prompt rows=300 at=30001|prompt rows=128 plain} {f16|f32} dim=128 " REAL_PREP,
    "append_index {decode rows=22 runs=6|prompt rows=97} at=250 f16 {block=8 pairs=16 adjacent|block=2 outliers}",

    "select_blocks {decode rows=48 runs=13 at=999|prompt rows=1|prompt rows=300} {f16|f32} " SMALL_INDEX
    " {ties|" SMALL_PREP "}",
    "select_blocks {decode rows=16|prompt rows=16} checked=16 end={2056|4104|8196} {f16|f32} " REAL_INDEX " ties",
    "select_blocks {decode rows=4|prompt rows=4} checked=4 end=262151 f16 heads=4 dim=32 top=512 ties",
    "select_blocks {decode rows=48 runs=7|prompt rows=130} at=30000 {f16|f16 " REAL_PREP "|f32 " REAL_PREP
    "} " REAL_INDEX,
    "select_blocks {decode rows=1 at=131071|prompt rows=1100 at=1500|prompt rows=97 at=70000} f16 " REAL_INDEX,
    "select_blocks {decode rows=6|prompt rows=65} at=9000 f16 {heads=3 dim=64 block=8 top=33|heads=1 block=2 top=2048}",

    "attend {decode rows=48 runs=13 at=999|prompt rows=1|prompt rows=300|prompt rows=97 at=999} " CACHES
    " {" SMALL_HEADS " top=8 gated " SMALL_PREP "|" PLAIN_HEADS " " PLAIN_PREP "}",
    "attend {decode rows=1 at=30000 f16|decode rows=1 at=9000 int8|prompt rows=3 at=9000 f16} " PLAIN_HEADS,
    "attend {decode rows=7 runs=3|prompt rows=130} at=700 {f16|int8} {heads=8,2 dim=256 gated " REAL_PREP
    "|heads=2 dim=128 sharp=8|heads=20,1 dim=96 block=8 top=5|heads=2,1 dim=32}",
    "attend {decode rows=1|decode rows=7 runs=4|prompt rows=33} checked=2 at=30000 {f16|int8} " REAL_HEADS " top=512",
    "attend {decode rows=2|prompt rows=3} checked=2 at=30000 f32 " REAL_HEADS " top=512",
    "attend {decode rows=48 runs=7|prompt rows=65|prompt rows=65 shared} checked=65 at=3001 f16 " REAL_HEADS
    " top=25 gated " REAL_PREP,
    "attend prompt rows=130 checked=19 {f16|int8} " REAL_HEADS " top=512",
    "attend {decode rows=7 end=2055|prompt rows=33 end=2070|prompt rows=17 at=30000 shared} f16 " REAL_HEADS
    " top=512 gated " REAL_PREP,

    "route {decode rows=48|prompt rows=1|prompt rows=300} {used=2 of=6|used=6 of=6|used=8 of=32|used=32 of=1024} "
    "{type=F32|type=BF16 ties|type=F32 nan}",
    "route {decode rows=1|decode rows=48|prompt rows=300} used=10 of=512 cols=2560 {type=BF16|type=F32 ties}",
    "route {decode rows=6|prompt rows=65} used=8 of=250 {type=Q8_0|type=F16}",
    "route {decode rows=3|decode rows=48|prompt rows=65} used=8 of=250 {type=Q8_0|type=F16 scaled bias} gate=Q4_K "
    "limit=1",
    "route {decode rows=1|decode rows=9} used=10 of=512 type=BF16 " REAL_EXPERT " gate=IQ4_XS down=IQ4_NL valve=BF16",

    "experts {decode rows=48|prompt rows=130} used=2 of=6 gate=* down=*",
    "experts {decode rows=5|prompt rows=65} used=3 of=7 cols=320 hidden=96 gate=* up=* down=* padded",
    "experts {decode rows=48|prompt rows=1|prompt rows=300} checked=300 used=4 of=32 cols=64 hidden=32 gate={F32|Q8_0} "
    "{skewed|absent}",
    "experts {decode rows=64|prompt rows=1100} checked=301 used=10 of=512 cols=64 hidden=64 gate=Q2_0 skewed absent",
    "experts prompt rows=150 checked=40 used=3 of=7 cols=640 hidden=288 gate=* skewed padded",
    "experts prompt rows={17|40|56|72|88|104|120} used=1 of=1 cols=384 hidden=160 gate=Q2_0",
    "experts decode rows={2|3|4} used=3 of=4 cols=320 hidden=96 gate={Q2_0|Q4_0|IQ3_S} repeats",
    "experts {decode rows=6|prompt rows=65} hidden=128 gate={F16|Q2_0|Q4_K} outliers",
    "experts {decode rows=3|prompt rows=65} hidden=640 gate=IQ2_XXS down=Q2_K",
    "experts {decode rows=1 used=10|decode rows=7 used=2|prompt rows=65 used=2} of=512 " REAL_EXPERT
    " {gate=Q2_0|gate=IQ2_S down=IQ4_NL|gate=Q4_K down=Q5_1}",
    "sum_experts {decode rows=48|prompt rows=1|prompt rows=97} {used=10 cols=2560|used=1 cols=32|used=32 cols=96}",

    /* DeepSeek's forms of the products. */
    "project {decode rows=48|prompt rows=130} {cols=1024 out=64 groups=2|cols=4096 out=256 groups=8} "
    "types={F32|F16|Q8_0|Q4_K}",
    "project {decode rows=7|prompt rows=65} out=1024 groups=8 types=Q8_0 accumulate",
    "project {decode rows=7|prompt rows=65} out=128,512,64,64,32,32,64,1 types=Q8_0,Q8_0,F16,F16,F16,F16,F32,BF16",
    "feed_forward {decode rows=7|prompt rows=65} gate={F32|Q8_0} limit=1",
    "experts {decode rows=48|prompt rows=130} used=6 of=8 hidden=64 gate={F32|IQ2_XXS down=Q2_K|MXFP4} limit=1 repeats "
    "skewed",
    "experts decode rows={1|4|7} used=4 of=9 cols=2048 hidden=1024 gate=IQ2_XXS down=Q2_K limit=1 repeats absent",
    "experts decode rows=3 used=2 of=3 cols=4096 hidden=64 gate=IQ2_XXS",
    "experts {decode rows=1|prompt rows=33} checked=1 used=2 of=256 " DEEP_EXPERT " gate=IQ2_XXS down=Q2_K",
    "route {decode rows=48|prompt rows=130} {used=6 of=256 type=F16|used=3 of=6 type=F32} scaled {bias|table|ties|bias "
    "nan}",
    "manifold_write {decode rows=48|prompt rows=130} {width=4096|streams=3 width=96}",
    "manifold_read {decode rows=48|prompt rows=130} {type=F32 write|type=F16 write apart iterations=2|type=F16 write "
    "last|type=Q8_0|type=BF16 streams=8 width=32 write|type=F32 streams=3 width=96 iterations=1}",
    "manifold_read prompt rows=700 checked=100 width=1312 type=F16 write",
    "manifold_read {decode rows=1|decode rows=7|prompt rows=65} width=4096 type={F16|F32} write",

    "compress {decode rows=48 runs=13 at=30000|prompt rows=3|prompt rows=130|prompt rows=97 at=30001} " KV_FORMATS
    " overlap",
    "compress {decode rows=48 runs=13 at=30000|prompt rows=130} dim=128 " KEY_FORMATS " overlap",
    "compress {decode rows=7 runs=3 at=29950|prompt rows=300 at=30001} " KV_FORMATS " block=128",
    "compress {decode rows=1 at=127|prompt rows=256 plain|prompt rows=1 at=262143} packed fp8 {block=128 "
    "sharp=40|block=2 dim=128 rotated=128|block=16 overlap}",
    "compress decode {rows=4 at=253|rows=21 at=250} packed fp8 {overlap|block=128}",
    "compress {decode rows=12|prompt rows=33} {packed fp8|f16 fp8|f32 fp8|packed fp4 dim=128|f32 fp4 dim=128} overlap "
    "exact",

    "top_k {decode|prompt} rows=4 width={511|512|513|1025|1537|2048|65537} {unique|ties|equal|bits|signs}",
    "top_k decode rows=4 width={4096|4097|32771|131072} {unique|ties|signs|top=2048}",
    "top_k {decode|prompt} rows=1 width=262144 {unique|ties|bits}",
    "top_k {decode rows=48|prompt rows=300} checked=13 {width=1 top=1|width=777 top=16|width=9001 "
    "top=2048|width=20000}",
    "select_blocks {decode rows=7 runs=3|prompt rows=65} at={1|30000} {f16|f32} " REAL_INDEX " scores",
    "select_latents {decode rows=12 runs=5 at=200|prompt rows=97} checked=7 " KEY_FORMATS " {scores|ties}",
    "select_latents {decode rows=4|prompt rows=33} checked=2 end=2070 {packed fp4|f16} " DEEP_INDEX " scores",
    "select_latents {decode rows=48 runs=7|prompt rows=130} checked=4 at=30000 packed fp4 heads=4 top=512",
    "select_latents {decode|prompt} rows=4 checked=4 end={2056|8196} packed fp4 heads=4 top=512 ties",
    "select_latents prompt {rows=67 end=2303 heads=64|rows=3 end=5000 heads=37} checked=3 {packed|f16} fp4 scores "
    "uneven={1|3|19}",
    "select_latents decode rows=3 checked=2 end={2303 heads=37|70000 heads=2} packed fp4 scores uneven=19",
    "select_latents prompt rows=1 {packed fp4|f16 dim=64 block=8}",

    "attend_latents {decode rows=22 runs=6 at=300|prompt rows=150} checked=9 " KV_FORMATS " top=16",
    "attend_latents {decode rows=7 runs=3|prompt rows=33} checked=7 at=250 {packed fp8|f16|f32} block=128",
    "attend_latents {decode rows=48 runs=13 at=100|prompt rows=1|prompt rows=97 at=77} packed fp8 {window=32|window=5 "
    "dim=128 heads=3 block=4}",
    "attend_latents {decode rows=12|prompt rows=33} {packed fp8|f16 fp8|f32 fp8} window=16 exact",
    "attend_latents decode {rows=40 at=7|rows=4 at=300} checked=9 packed fp8 window=16 heads=17",
    "attend_latents decode rows=2 at=131070 packed fp8 heads=16 {block=128|top=700}",
    "attend_latents {decode rows=4|prompt rows=33} at=30000 {packed fp8|f16} " DEEP_HEADS,
    "attend_latents {prompt rows=130 checked=7 top=512|prompt rows=33 end=2070 top=512 shared|decode rows=7 runs=3 "
    "at=30000 block=128|prompt rows=33 at=30000 block=128|prompt rows=65 at=100} packed fp8 heads=64",

    /* What DSpark alone asks for: a ring that one head extends, the mean of the streams, and its Markov term. */
    "attend_latents {decode rows=10 runs=2 heads=1|decode rows=5 runs=5 heads=64|prompt rows=140 heads=1} checked=5 "
    "at=300 packed fp8 window=133",
    "sum_experts {decode rows=5|prompt rows=65} used=4 cols=4096",
    "project {decode rows=1|decode rows=6} {cols=8192 out=1100|cols=17408 out=40} types={Q8_0|Q3_K|BF16}",
    "project {decode rows=1|decode rows=4} cols=6144 out={2560|5300} types={Q4_K|IQ4_XS}",
    /* These nearly fill 99 KB of shared memory. */
    "project {decode rows=1|decode rows=4} {cols=6144 out=512 types=F32|cols=17408 out=520 types=Q6_K}",
    "project decode rows=4 cols=5120 out=1024,512,48,48 types=Q4_K,Q4_K,F32,F32",
    "project decode rows=2 out=51968 types={Q8_0|BF16} accumulate",

    /* The real heads at the start of a sequence, where ids of -1 pad the lists, and far into it, with 2,051 cells. The
     * filter "rows=96" picks these, and an emulator can afford them. */
    "delta_net prompt rows=96 {end=96|at=30000} " REAL_DELTA,
    "select_blocks prompt rows=96 checked=5 {end=96|at=30000} f16 " REAL_INDEX " " REAL_PREP,
    "attend prompt rows=96 checked=5 {end=96|at=30000} {f16|int8} " REAL_HEADS " top=512",
    "select_latents prompt rows=96 checked=3 {end=96|at=30000} packed fp4 " DEEP_INDEX,
    "attend_latents prompt rows=96 checked=5 {end=96|at=30000} packed fp8 " DEEP_HEADS,

    /* Whole chunks. */
    "top_k prompt checked=7 ties",
    "top_k prompt rows=512 checked=8 width={511|512|513|1025|1537|2048|2049|65537} {unique|ties|equal|bits|signs}",
    "select_blocks prompt end=40000 checked=5 f16 " REAL_INDEX " ties",
    "select_latents prompt end=40000 checked=3 packed fp4 heads=4 top=512 ties",
    "select_latents prompt end=9000 checked=3 packed fp4 heads=4 top=512 ties",
    "project prompt cols=512 out=256,48 types=Q4_K,BF16",
    "hyper_read prompt width=128 down=BF16 inject=BF16 write",
    "select_blocks prompt end=20000 checked=5 f16 " REAL_INDEX " ties",
    "attend prompt end=9000 checked=7 f16 heads=12,1 dim=256 top=128",
    "route prompt used=10 of=512 type=BF16",
    "experts prompt used=10 of=512 cols=128 hidden=64 gate=Q2_0",
    NULL,
};

/* The types are those of the published mixes. */
#define STEPS "{decode rows=1|decode rows=4|prompt}"
#define DECODES "{decode rows=1|decode rows=4} end={4096|131072}"
#define DENSE_TYPES "{Q3_K|IQ3_S|IQ4_XS|Q4_K|Q5_K|Q6_K|Q8_0|BF16}"

const char *const wn_timed_cases[] = {
    "embed " STEPS " {type=Q4_K cols=2560 table=8192 copies=4|type=IQ4_NL cols=160 count=16 ordered}",
    "norm " STEPS " cols=2560",
    "project " STEPS " cols=2560 out=10240,6144 types=" DENSE_TYPES,
    "project " STEPS " cols=6144 out=2560 types=" DENSE_TYPES,
    "project " STEPS " cols=2560 {out=10240,6144,48,48 types=Q4_K,IQ4_XS,BF16|"
    "out=12288,512,512,512,128 types=Q4_K,Q5_K,Q6_K,BF16}",
    "project decode rows={1|4} cols=2560 out=248320 types=Q6_K",
    "feed_forward " STEPS " " REAL_EXPERT " {gate=Q4_K down=IQ4_NL valve=BF16|gate=Q8_0 valve=F32}",
    "hyper_write " STEPS " width=2560",
    "hyper_read " STEPS " " REAL_HYPER " {down=BF16 inject=BF16|down=Q8_0 inject=F32} write",
    "ngram_mix " STEPS " at=4096 width=2560",
    "delta_net " STEPS " at=4096 " REAL_DELTA,
    "append_kv " STEPS " at=4096 {f16|int8} dim=256 " REAL_PREP,
    "append_index " STEPS " at=4095 f16 dim=128 " REAL_PREP,
    "select_blocks " DECODES " f16 " REAL_INDEX " " REAL_PREP,
    "select_blocks prompt end={8192|32768|131072} f16 " REAL_INDEX " " REAL_PREP,
    "attend " DECODES " {f16|int8} " REAL_HEADS " top=512 gated " REAL_PREP,
    "attend prompt {end=32768|end=32768 shared|end=8192} {f16|int8} " REAL_HEADS " top=512 gated " REAL_PREP,
    "attend " STEPS " end=8192 f16 {heads=8,2 dim=256 gated " REAL_PREP "|" PLAIN_HEADS " " PLAIN_PREP "}",
    "route " STEPS " used=10 of=512 cols=2560 type={BF16|F32}",
    "experts " STEPS " used=10 of=512 " REAL_EXPERT " {gate=Q2_0|gate=IQ2_S down=IQ4_NL|gate=IQ3_XXS down=IQ4_NL|"
    "gate=IQ3_S down=Q2_0|gate=Q4_K down=Q5_1}",
    "sum_experts " STEPS " used=10 cols=2560",

    /* DeepSeek. */
    "project " STEPS " {cols=1024 out=32768,8192 types=Q8_0,F16|cols=4096 out=8192 groups=8 types=Q8_0|cols=8192 "
    "out=4096 types=Q8_0|cols=4096 out=1024,512,1024,1024,256,256,64 types=Q8_0,Q8_0,F16}",
    "feed_forward " STEPS " " DEEP_EXPERT " gate=Q8_0",
    "manifold_write " STEPS " width=4096",
    "manifold_read " STEPS " width=4096 type=F16 write",
    "compress " STEPS " at=4095 {packed fp8 overlap|packed fp8 block=128|packed fp4 dim=128 overlap}",
    "select_latents " DECODES " packed fp4 " DEEP_INDEX,
    "select_latents prompt {end=8192|end=32768|rows=2048 end=262144} packed fp4 " DEEP_INDEX,
    "top_k {decode rows=1 width=1024|decode rows=1 width=32768|decode rows=1 width=262144|prompt rows=6144 "
    "width=2048|prompt rows=4096 width=65536}",
    "attend_latents " DECODES " packed fp8 {" DEEP_HEADS "|heads=64 block=128}",
    "attend_latents prompt rows=6144 end=32768 {packed fp8 top=512|f16 top=512|packed fp8 top=512 shared|packed fp8 "
    "block=128|packed fp8} heads=64",
    "route " STEPS " used=6 of=256 cols=4096 type=F16 scaled bias",
    "experts " STEPS " used=6 of=256 " DEEP_EXPERT " {gate=IQ2_XXS down=Q2_K|gate=MXFP4}",
    NULL,
};
