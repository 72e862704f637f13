{{- /*
Each Secret is made once, by a hook. It is then no part of the release, so no upgrade, rollback or
uninstall changes it, and an operator's edits to it last.

`helm template` cannot see whether one exists. It renders an immutable one, so that applying a later
render cannot replace it.
*/}}
{{- $gateway := (include "kvrelay.components" . | fromJson).gateway }}
{{- range $value, $secret := include "kvrelay.credentials" (list . $gateway) | fromJson }}
{{- if and $secret.generated (not (lookup "v1" "Secret" $.Release.Namespace $secret.name)) }}
{{- /* Even an empty list has fields, unless Helm has no cluster to ask. */}}
{{- $connected := lookup "v1" "Service" $.Release.Namespace "" }}
{{- /* Only a render for a real cluster, such as Argo CD's, is told that cluster's kinds. */}}
{{- if and (not $connected) (or $.Release.IsUpgrade ($.Capabilities.APIVersions.Has "v1/Secret")) }}
  {{- fail `This render cannot read the cluster, so it would make a new API key and new certificates each time.
Create those Secrets yourself, and name them in secrets.apiKeys.name and secrets.clusterTls.name: see
"With helm template or Argo CD" in docs/deploy.md. To preview a Helm release, use --dry-run=server.` }}
{{- end }}
---
apiVersion: v1
kind: Secret
{{- if $connected }}
{{ include "kvrelay.metadata" (list $ (dict "name" $secret.name "annotations" (dict "helm.sh/hook" "pre-install,pre-upgrade"))) }}
{{- else }}
# This differs at each render. To apply rendered manifests, set secrets.{{ $value }}.name instead.
{{ include "kvrelay.metadata" (list $ (pick $secret "name")) }}
immutable: true
{{- end }}
{{- if eq $value "apiKeys" }}
data:
  keys: {{ randAlphaNum 40 | b64enc | quote }}
{{- else }}
{{- /* Nothing would renew them, so they last a century. The authority's key is not kept, so it signs no more. */}}
{{- $authority := genCA (print $secret.name "-ca") 36500 }}
{{- $identity := genSignedCert $secret.serverName nil (list $secret.serverName) 36500 $authority }}
type: kubernetes.io/tls
data:
  tls.crt: {{ b64enc $identity.Cert }}
  tls.key: {{ b64enc $identity.Key }}
  ca.crt: {{ b64enc $authority.Cert }}
{{- end }}
{{- end }}
{{- end }}
