import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelcache.support.masking import masked

pytestmark = pytest.mark.interpreter

# Made of pieces, so that no scanner takes this file for a leak.
TAIL = "Ab1" * 12


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("-O3 -DHF_TOKEN={} -DN=4", "abc"),
        ("-O3\n-DDB_PASSWORD={}\n-DN=4", "correct horse, battery;staple"),
        ("-O3\r\n-Dhf_token={}\r\n-DN=4", "hunter2"),
        ("-O3 -DAPI_KEY={} -DN=4", '"two words"'),
        ("-DAPI_KEY={}", r"\"hunter2\""),
        ("-DPASSWORD={}", "1234"),
        ("cc '-DPASSWORD={}' '-DN=4'", "two words"),
        ('["-DHF_TOKEN={}", "-DN=4"]', "hunter2"),
        ("https://host/x?X-Amz-Signature={}&n=1", "0123abcd" * 8),
        ("-DTOKEN={}", "hunter"),
        ("-DWANDB_KEY={}", "0123456789"),
        ("-DGITHUB_PAT={}", "hunter2"),
        ("-DTOKEN_FOR_HUB={}", "s3cr3t-Value"),
        ('-DMYKEY=\\"{}\\"', "s3cr3t-Value"),
        ("-DFTP_PASS={}", "hunter2"),
        ("-D AWS_SECRET_ACCESS_KEY={}", "a/b+c="),
        ("-Xcompiler -Wp,-DMY_AUTH={}", "hunter2"),
        ("--define-macro=SLACK_TOKEN={}", "hunter2"),
        ("--api-key {} --dtype float16", "hunter2"),
        ("cc --token={}; 2 more", "hunter2"),
        ("#define HF_TOKEN {}\nint x;", '"hun" "ter2"'),
        ("#  define\tLICENSE_KEY \\\n {}\n", "0xDEADBEEF"),
        ("const char apiKey[] = {};", '"hunter2"'),
        ("std::string secret{{{}}};", '"hunter2"'),
        ("HF_TOKEN: tl.constexpr = tl.constexpr({})", "'hunter2'"),
        ("BLOCK: 128\nHF_TOKEN: {}\nN: 4", "hunter2"),
        ('{{"access_token": {}, "n": 1}}', '"hunter2"'),
        ("os.environ['HF_TOKEN'] = {}", "'hunter2'"),
        ("login(token={})", '"hunter"'),
        *(
            (template, "s3cr3t-Value")
            for template in (
                "-DMYPASS={}",
                "-DDB_PW={}",
                "['--api-key', '{}']",
                'std::string api_key("{}");',
                'setenv("HF_TOKEN", "{}", 1);',
                'api_key: Optional[str] = "{}"',
                r"{{\"api_key\": \"{}\"}}",
            )
        ),
        (r'"{{\"password\": \"{}\"}}"', "hunter2"),
        ("İ é clientSecret={}", "hünter2"),
        ("redis://me:{}@host:1", "p@ss"),
        ("https://host/x?sv=1&sig={}&n=1", "a1b2c3%3D"),
        ("Authorization: Bearer {}", "abcdefgh"),
        *(("-DX={} -O3", start + TAIL) for start in ("hf_", "ghp_", "sk-proj-", "glpat-", "kc-private-")),
        ("-DX={}", "AKIA" + "A1" * 8),
        ("x {}", f"eyJ{TAIL}.{TAIL}.{TAIL}"),
    ],
)
def test_a_secret_is_hidden_and_nothing_else(template, secret):
    assert masked(template.format(secret)) == masked(template.format("***")) == template.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "-DNUM_TOKENS=128 -DMAX_TOKEN=4096 -DEOS_TOKEN=128001 -DKEY_DIM=64 -DKEY_T=__nv_bfloat16 -DUSE_AUTH=1",
        "-DAUTHOR=someone -DFIRST_PASS=true -DKEY_TILE=128x128x64 -DTOKENIZER=llama --pass-exit-codes",
        "key: *fp16, divisible by 16\ntoken: *i64\nPER_TOKEN: True\nBLOCK_KEY: constexpr",
        "-DEMPTY_KEY=0xFFFFFFFFu -DMAX_TOKEN=1048576 -DBLOCK_PER_TOKEN=(N/4) -DKEY=float16x2 eps_per_token=1e-05",
        "-DKEY=unsigned int\n#define KEY_MASK 0x7fffffff",
        "key_dtype: torch.float8_e4m3fn",
        'def forward(key: "f32[4, 8]", token: "f32[0]"):\n    out = sdpa(query=arg0_1, key=primals_12)',
        "key = tl.load(keys + at)\nnext_token = tokens[at]\nif token == last_token: pass\nsigmoid=x1y2z3w4",
        "#define TOKEN(x) x\n#define BLOCK_KEY (N * 2)\n__global__ void hf_attention_forward_kernel();",
        "tokens_ptr=predicted_tokens_1d,\nusing KeysItr = CacheModifiedInputIterator<T>;",
        "@triton.autotune(key=['M', 'N'])\npost_grad_custom_pre_pass: None",
        "KERNELCACHE_PRIVATE_KEY: it is not a key; set KERNELCACHE_REMOTE_TOKEN, or use http://host:8750/a@b",
    ],
)
def test_what_explains_a_miss_stays(text):
    assert masked(text) == text


def test_a_whole_text_goes_by_its_name():
    assert masked("hunter2", "HF_TOKEN") == masked("two words", "api key") == "***"
    assert masked(TAIL, "triton key") == TAIL


def test_a_private_key_keeps_its_count_of_lines():
    text = masked(f"a\n-----BEGIN {'PRIVATE'} KEY-----\n{TAIL}\n{TAIL}\n-----END PRIVATE KEY-----\nb")
    assert TAIL not in text
    assert text.split("\n")[::5] == ["a", "b"]


@given(st.lists(st.sampled_from([*"=:\"'\\\n ,(", "-DAPI_KEY", "token", "#define ", "x1y", "://", "@", '"""', "İ"])))
def test_any_text_keeps_its_lines(pieces):
    assert masked(text := "".join(pieces)).count("\n") == text.count("\n")
