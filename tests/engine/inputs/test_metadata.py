import datetime
import io
import json
import socket
from dataclasses import astuple
from html import escape

import c2pa
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from PIL import Image, PngImagePlugin

from hfi.inputs.c2pa_claims import collect_store_claims, read_c2pa_claims
from hfi.inputs.declarations import merge_claims
from hfi.inputs.reader import read_image
from tests.support.images import create_image, encode_image

SETTINGS = "a secret, Model: secret\n"
SETTINGS += 'Steps: 20, Sampler: Euler, Hires prompt: "x, Model: secret", Model: v1-5'
GRAPH = {
    "1": {
        "class_type": "Loader",
        "inputs": {"text": "secret", "ckpt_name": "secret\\xl.safetensors"},
    }
}
SOURCE = "http://cv.iptc.org/newscodes/digitalsourcetype/"
TRAINED = SOURCE + "trainedAlgorithmicMedia"
COMPOSITE = SOURCE + "compositeWithTrainedAlgorithmicMedia"
UNNAMED = "a generative model"
NO_DECLARATION = None, None, None


def read_declared_tool(data):
    return read_declaration(data)[0]


def read_declaration(data):
    return astuple(read_image(data, 64).declaration)


def create_generated_fields(tool):
    return tool, "stated", None


def create_edited_fields(tool):
    return None, None, tool


def encode_png(compressed=False, side=64, **texts):
    info = PngImagePlugin.PngInfo()
    for keyword, text in texts.items():
        info.add_text(keyword, text, zip=compressed)
    return encode_image(create_image(side), pnginfo=info)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ({"parameters": SETTINGS}, "Stable Diffusion web UI (v1-5)"),
        ({"prompt": json.dumps(GRAPH)}, "ComfyUI (xl)"),
        ({"invokeai_metadata": '{"model": {"key": "1", "name": "flux"}}'}, "InvokeAI (flux)"),
        ({"Comment": '"secret" --ddim_steps 9 --ckpt "a.ckpt [12]"'}, "Stable Diffusion (a)"),
        ({"Dream": '"secret" -s50'}, "InvokeAI"),
        ({"Software": "NovelAI", "Description": "secret"}, "NovelAI"),
        ({"Description": "Steps: 3, then turn left. Not made with Midjourney"}, None),
        ({"Software": "GIMP", "transparency": "a word", "exif": "b'Exif'"}, None),
    ],
)
def test_png_parameters_give_tool_name_without_prompt(texts, expected, compressed):
    assert read_declared_tool(encode_png(compressed, **texts)) == expected


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "AVIF"])
def test_declaration_is_read_from_exif_and_iptc_source_type(image_format):
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0x9286] = b"UNICODE\0" + SETTINGS.encode("utf-16-be")
    assert (
        read_declared_tool(encode_image(create_image(), image_format, exif=exif.tobytes()))
        == "Stable Diffusion web UI (v1-5)"
    )
    for kind, expected in {
        "trainedAlgorithmicMedia": "a generative model",
        "digitalCapture": None,
    }.items():
        xmp = f'<x Iptc4xmpExt:DigitalSourceType="{SOURCE}{kind}"/>'.encode()
        assert read_declared_tool(encode_image(create_image(), image_format, xmp=xmp)) == expected


def create_signer():
    """A C2PA signer with a newly generated test certificate."""
    now = datetime.datetime.now(datetime.UTC)
    keys = [ec.generate_private_key(ec.SECP256R1()) for _ in "ab"]
    fields = x509.NameOID.COMMON_NAME, x509.NameOID.ORGANIZATION_NAME
    names = [x509.Name([x509.NameAttribute(f, name) for f in fields]) for name in ("leaf", "root")]
    day = datetime.timedelta(1)
    leaf = x509.CertificateBuilder(
        names[1], names[0], keys[0].public_key(), 1, now - day, now + day
    )
    for extension in (
        x509.KeyUsage(True, *[False] * 8),
        x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.EMAIL_PROTECTION]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(keys[1].public_key()),
    ):
        leaf = leaf.add_extension(extension, critical=False)
    chain = leaf.sign(keys[1], hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()
    return c2pa.Signer.from_callback(
        lambda data: keys[0].sign(data, ec.ECDSA(hashes.SHA256())), c2pa.C2paSigningAlg.ES256, chain
    )


@pytest.mark.parametrize(
    ("kind", "expected"), [("trainedAlgorithmicMedia", "Painter"), ("digitalCapture", None)]
)
def test_c2pa_source_type_determines_declaration(kind, expected):
    action = {
        "action": "c2pa.created",
        "softwareAgent": {"name": "Painter"},
        "digitalSourceType": SOURCE + kind,
    }
    builder = c2pa.Builder(
        {"assertions": [{"label": "c2pa.actions", "data": {"actions": [action]}}]}
    )
    builder.sign(
        create_signer(),
        "image/jpeg",
        io.BytesIO(encode_image(create_image(), "JPEG")),
        signed := io.BytesIO(),
    )
    assert read_declared_tool(signed.getvalue()) == expected


def test_c2pa_reader_does_not_fetch_remote_manifest():
    with socket.create_server(("127.0.0.1", 0)) as server:
        xmp = (
            '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
            '<rdf:Description xmlns:dcterms="http://purl.org/dc/terms/" '
            f'dcterms:provenance="http://127.0.0.1:{server.getsockname()[1]}/m.c2pa"/></rdf:RDF></x:xmpmeta>'
        )
        file = io.BytesIO(encode_image(create_image(), "JPEG", xmp=xmp.encode()))
        assert list(read_c2pa_claims(file, "JPEG")) == []
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_declaration_preserves_scores_and_makes_verdict_inconclusive(make_engine):
    undeclared, declaring = make_engine(verdict=True).score(
        [encode_png(side=200), encode_png(side=200, parameters=SETTINGS)]
    )
    assert (undeclared.score, undeclared.p_value) == (declaring.score, declaring.p_value)
    assert (undeclared.verdict, declaring.verdict) == ("not_detected", "inconclusive")
    assert declaring.declared in declaring.reason


@pytest.mark.parametrize(
    ("packet", "expected"),
    [
        (f"<e:DigitalSourceType>{TRAINED}</e:DigitalSourceType>", create_generated_fields(UNNAMED)),
        (f"<e:DigitalSourceType rdf:resource='{TRAINED}'/>", create_generated_fields(UNNAMED)),
        (
            '<d:a>R & D</d:a><d:b e:DigitalSourceType="trainedAlgorithmicMedia"/>',
            create_generated_fields(UNNAMED),
        ),
        (f'<rdf:Description e:DigitalSourceType="{COMPOSITE}"/>', create_edited_fields(UNNAMED)),
        (
            f'<rdf:Description e:DigitalSourceType="{SOURCE}compositeSynthetic"/>',
            create_edited_fields(UNNAMED),
        ),
        (
            f'<rdf:Description xmp:CreatorTool="Adobe Firefly" e:DigitalSourceType="{COMPOSITE}"/>',
            create_edited_fields("Adobe Firefly"),
        ),
        (
            f'<xmpMM:Pantry><rdf:li e:DigitalSourceType="{TRAINED}"/></xmpMM:Pantry>',
            create_edited_fields(UNNAMED),
        ),
        (f"<dc:description><rdf:li>{TRAINED}</rdf:li></dc:description>", NO_DECLARATION),
        (
            f'<dc:title>Set e:DigitalSourceType="{TRAINED}" or CreatorTool="ComfyUI"</dc:title>',
            NO_DECLARATION,
        ),
        (f'<rdf:Description e:DigitalSourceType="{SOURCE}algorithmicMedia"/>', NO_DECLARATION),
    ],
)
def test_xmp_source_type_is_read_only_from_its_property(packet, expected):
    assert read_declaration(encode_image(create_image(), "JPEG", xmp=packet.encode())) == expected


@pytest.mark.parametrize(
    ("software", "expected"),
    [
        ("DALL·E 3", "DALL·E"),
        ("dall-e-3", "dall-e"),
        ("Ideogram AI", "Ideogram"),
        ("Dallmeier", None),
        ("Randall-Engineering", None),
        ("Ideogrammar", None),
    ],
)
def test_generator_names_match_whole_words(software, expected):
    assert (
        read_declared_tool(
            encode_image(create_image(), "JPEG", xmp=f'<a x:CreatorTool="{software}"/>'.encode())
        )
        == expected
    )


@pytest.mark.parametrize(
    ("label", "certainty"), [("1", "stated"), (2, "possible"), ("3", "suspected"), ("0", None)]
)
def test_gb45438_label_is_read_from_each_location(label, certainty):
    fields = {"Label": label, "ContentProducer": "001191110102MACQD9K64010000", "ProduceID": "丢尀"}
    value = json.dumps(fields, ensure_ascii=False)
    packets = [f"<TC260:AIGC>{escape(value)}</TC260:AIGC>", f'<a TC260:AIGC="{escape(value)}"/>']
    files = [
        encode_png(AIGC=value),
        *(encode_image(create_image(), "JPEG", xmp=p.encode()) for p in packets),
    ]
    for comment in (
        b"ASCII\0\0\0" + json.dumps({"AIGC": fields}).encode(),
        json.dumps({"AIGC": value}),
        b"UNICODE\0" + f'{{"AIGC": {value}}}'.encode("utf-16-le"),
    ):
        exif = Image.Exif()
        exif.get_ifd(0x8769)[0x9286] = comment
        files.append(encode_image(create_image(), "JPEG", exif=exif.tobytes()))
    expected = certainty and f"{UNNAMED} (GB 45438 label)", certainty, None
    assert [read_declaration(file) for file in files] == [expected] * len(files)
    assert read_declared_tool(encode_png(Comment=json.dumps({"Label": label}))) is None


def create_action(name, source_type=None, agent=None, **fields):
    optional = {"digitalSourceType": source_type, "softwareAgent": agent}
    return {"action": f"c2pa.{name}", **{k: v for k, v in optional.items() if v}, **fields}


def create_manifest(*actions, data=None, **fields):
    data = {"actions": list(actions), **(data or {})}
    return {"assertions": [{"label": "c2pa.actions.v2", "data": data}], **fields}


def sign_jpeg(manifest, ingredient=None, relationship=None):
    # Real files break rules that the library enforces when it signs.
    context = c2pa.Context.from_dict({"verify": {"verify_after_sign": False}})
    builder = c2pa.Builder(manifest, context=context)
    if ingredient:
        description = {"title": "a.jpg", "relationship": relationship}
        builder.add_ingredient(description, "image/jpeg", io.BytesIO(ingredient))
    source = io.BytesIO(encode_image(create_image(), "JPEG"))
    builder.sign(create_signer(), "image/jpeg", source, signed := io.BytesIO())
    return signed.getvalue()


def test_only_a_chain_of_parent_ingredients_carries_generated():
    generated = sign_jpeg(create_manifest(create_action("created", TRAINED, "Painter")))
    capture = create_manifest(create_action("created", SOURCE + "digitalCapture"))
    child = sign_jpeg({}, generated, "parentOf")
    collage = sign_jpeg(capture, child, "componentOf")
    assert read_declaration(child) == create_generated_fields("Painter")
    assert read_declaration(collage) == create_edited_fields("Painter")
    assert read_declaration(sign_jpeg({}, collage, "parentOf")) == create_edited_fields("Painter")
    assert read_declaration(sign_jpeg(capture, generated, "inputTo")) == create_edited_fields(
        "Painter"
    )


def test_signed_template_and_issuer_are_read():
    template = {"action": "c2pa.created", "digitalSourceType": TRAINED}
    manifest = create_manifest(
        create_action("created", agent="API"), data={"templates": [template]}
    )
    assert read_declaration(sign_jpeg(manifest)) == create_generated_fields("leaf")


OPENAI = {"signature_info": {"issuer": "OpenAI"}}
IDEOGRAM = {"label": "com.ideogram.generation", "data": {"system_name": "Ideogram"}}
MANIFESTS = {
    "generative fill": (
        create_manifest(create_action("opened"), create_action("edited", TRAINED, "Filler")),
        create_edited_fields("Filler"),
    ),
    "created as a composite": (
        create_manifest(create_action("created", COMPOSITE, "Filler")),
        create_edited_fields("Filler"),
    ),
    "generated and edited": (
        create_manifest(
            create_action("created", TRAINED, "A"), create_action("edited", COMPOSITE, "B")
        ),
        ("A", "stated", "B"),
    ),
    "known generator without a source type": (
        create_manifest(create_action("created"), claim_generator="Dreamina/7.5.0 c2pa-rs/0.4"),
        create_generated_fields("Dreamina"),
    ),
    "camera without a source type": (
        create_manifest(create_action("created"), claim_generator="M11-P/2.0.2"),
        NO_DECLARATION,
    ),
    "vendor assertion": ({"assertions": [IDEOGRAM]}, create_generated_fields("Ideogram")),
    "wildcard template and agent index": (
        create_manifest(
            create_action("created"),
            data={
                "templates": [
                    {"action": "*", "digitalSourceType": TRAINED, "softwareAgentIndex": 1}
                ],
                "softwareAgents": [{"name": "A"}, {"name": "B"}],
            },
        ),
        create_generated_fields("B"),
    ),
    "action overrides template": (
        create_manifest(
            create_action("created", SOURCE + "digitalCapture"),
            data={"templates": [{"action": "*", "digitalSourceType": TRAINED}]},
        ),
        NO_DECLARATION,
    ),
    "partner model": (
        create_manifest(
            create_action(
                "opened",
                parameters={
                    "com.adobe.digitalSourceType": TRAINED,
                    "com.adobe.details": "imagen-3",
                },
            )
        ),
        create_generated_fields("imagen-3"),
    ),
    "generic agent": (
        create_manifest(
            create_action("created", TRAINED, {"name": "API", "version": "gpt-image-2"}), **OPENAI
        ),
        create_generated_fields("OpenAI (gpt-image-2)"),
    ),
    "signing library": (
        create_manifest(
            create_action("created", TRAINED), claim_generator_info=[{"name": "c2pa-rs"}], **OPENAI
        ),
        create_generated_fields("OpenAI"),
    ),
    "cycle and wrong types": (
        create_manifest(
            7,
            create_action("edited", ["x"], 3, parameters=[], softwareAgentIndex="0"),
            ingredients=[{"relationship": "parentOf", "active_manifest": "active"}],
        ),
        NO_DECLARATION,
    ),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_collect_store_claims_classifies_active_manifest(name):
    """The stores are written in the form of c2pa's JSON report, without the library."""
    manifest, expected = MANIFESTS[name]
    unreferenced = create_manifest(create_action("created", TRAINED, "Unreferenced"))
    store = {"active_manifest": "active", "manifests": {"other": unreferenced, "active": manifest}}
    assert astuple(merge_claims(collect_store_claims(store))) == expected


def test_rows_distinguish_generated_edited_and_weak_labels(make_engine):
    engine = make_engine(verdict=True)
    edited_file = encode_image(
        create_image(), "JPEG", xmp=f'<a e:DigitalSourceType="{COMPOSITE}"/>'.encode()
    )
    result = engine.score(
        [encode_png(Software="NovelAI"), encode_png(AIGC='{"Label": "2"}'), edited_file]
    )
    assert result.verdict == ["inconclusive"] * 3
    assert result.declared_certainty == ["stated", "possible", None]
    assert (result[2].declared, result[2].edited_with) == (None, UNNAMED)
    assert result[2].reason == f"its metadata declares an edit with {UNNAMED}"
