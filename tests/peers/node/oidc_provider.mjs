// A certified OpenID provider on loopback: `node oidc_provider.mjs PORT CONFIGURATION_AS_JSON`.
// Its own development pages take any name and password. It registers clients, and issues a JWT for any resource.
import Provider from "oidc-provider";

const [port, given] = process.argv.slice(2);
const provider = new Provider(`http://127.0.0.1:${port}`, {
  scopes: ["openid", "offline_access", "read"],
  claims: { email: ["email", "email_verified"], profile: ["groups"] },
  conformIdTokenClaims: false,
  findAccount: (_, sub) => ({
    accountId: sub,
    claims: () => ({ sub, email: `${sub}@example.com`, email_verified: true, groups: [`team-of-${sub}`] }),
  }),
  features: {
    clientCredentials: { enabled: true },
    registration: { enabled: true },
    revocation: { enabled: true },
    resourceIndicators: {
      getResourceServerInfo: (_, audience) => ({ audience, scope: "read", accessTokenFormat: "jwt" }),
    },
  },
  ...JSON.parse(given),
});
provider.listen(Number(port), "127.0.0.1");
