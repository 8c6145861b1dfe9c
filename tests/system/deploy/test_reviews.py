"""The chart's values for reviews give settings that the gateway takes."""

from gateway.config.load import load_settings
from tests.system.deploy.helm import config_text

UPSTREAM = {"upstream": {"url": "http://orders:8000/mcp"}}


def test_the_secret_and_the_config_meet_in_the_settings(helm, tmp_path):
    objects = helm.render(
        **UPSTREAM,
        ingress={"enabled": True, "host": "mcp.example.com", "tlsSecret": "tls"},
        review={"access": "sign_in", "existingSecret": "reviews"},
        config={"review": {"sign_in": {"issuer": "https://id.example.com", "client_id": "mcp", "approvers": ["ada"]}}},
    )
    secret = {"webhook": "https://hooks.example.com/a", "webhook-secret": "w" * 16, "client-secret": "c"}
    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    sources = {item["name"]: item.get("valueFrom", {}).get("secretKeyRef", {}) for item in container["env"]}
    variables = {name: secret[source["key"]] for name, source in sources.items() if source.get("name") == "reviews"}
    (path := tmp_path / "gateway.yaml").write_text(config_text(objects))
    review = load_settings({}, variables, path).review
    assert (review.access, review.sign_in.approvers) == ("sign_in", ["ada"])
    assert [review.webhook, review.webhook_secret, review.sign_in.client_secret] == list(secret.values())


def test_reviews_need_an_https_address(helm):
    values = UPSTREAM | {"review": {"access": "link"}, "ingress": {"enabled": True, "host": "mcp.example.com"}}
    assert "ingress.tlsSecret" in helm.template(values=values, check=False).stderr
