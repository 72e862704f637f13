# Tests a tag such as v1.2.3, then publishes its images, chart and wheels. See docs/image.md.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash # Named, so that it has pipefail.

env:
  REGISTRY: ${{ vars.REGISTRY }} # HOST/OWNER

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Check the tag and the registry
        run: |
          expect() {
            if [ "v$2" != "$GITHUB_REF_NAME" ]; then
              echo "::error::The tag is $GITHUB_REF_NAME, but $1 is $2"
              exit 1
            fi
          }
          expect "version in pyproject.toml" "$(sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)"
          for key in version appVersion; do
            expect "$key in Chart.yaml" "$(sed -n "s/^$key: //p" helm/kvrelay/Chart.yaml)"
          done
          if [[ $REGISTRY != ?*/?* ]]; then
            echo "::error::Set the repository variable REGISTRY to HOST/OWNER"
            exit 1
          fi

  test:
    needs: check
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The upgrade tests run the previous release's code.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Lint and test
        # As root, or the tests that make network namespaces skip.
        run: sudo env "PATH=$PATH" CI=true bash .ci/run
      - name: Run the thorough tests
        run: sudo env "PATH=$PATH:$PWD/build/tools/bin" CI=true make test-all ARGS="-m thorough"

  build:
    needs: check
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      matrix:
        include:
          - {target: cpu, suffix: ""}
          - {target: cuda, suffix: -cuda}
    env:
      TARGET: ${{ matrix.target }}
      SUFFIX: ${{ matrix.suffix }}
    steps:
      - uses: actions/checkout@v5
      - name: Make room for CUDA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build the image
        run: make image TARGET="$TARGET" IMAGE="$REGISTRY/kvrelay"
      - name: Get an answer from it, on CPUs
        run: |
          KVRELAY_API_KEY=$(openssl rand -hex 16)
          export KVRELAY_API_KEY KVRELAY_IMAGE=$REGISTRY/kvrelay:${GITHUB_REF_NAME#v}$SUFFIX
          trap 'docker compose logs; docker compose down' EXIT
          docker compose up --wait --wait-timeout 900
          python3 helm/kvrelay/files/smoke.py http://127.0.0.1:8000 split 120
      - name: Save the image
        run: |
          mkdir dist
          docker save "$REGISTRY/kvrelay:${GITHUB_REF_NAME#v}$SUFFIX" | zstd -T0 -o "dist/$TARGET.tar.zst"
      - name: Save the wheel that is in it
        if: matrix.target == 'cpu'
        run: docker build --target dist --output dist .
      - name: Build the client's wheel
        if: matrix.target == 'cpu'
        run: python3 -m pip wheel --no-deps --wheel-dir dist ./clients/python
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist
          compression-level: 0
          retention-days: 3

  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: write # For the GitHub release.
    steps:
      - uses: actions/checkout@v5
      - uses: azure/setup-helm@v4
      - name: Make room for CUDA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Package the chart, with the published image as its default
        run: |
          sed -i "s|^  repository: kvrelay\b|  repository: $REGISTRY/kvrelay|" helm/kvrelay/values.yaml
          helm package helm/kvrelay --destination dist
      - name: Push the images and the chart
        env:
          USERNAME: ${{ secrets.REGISTRY_USERNAME }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          for image in dist/*.tar.zst; do zstd -dc "$image" | docker load; done
          docker login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          docker push --all-tags "$REGISTRY/kvrelay"
          helm push dist/kvrelay-*.tgz "oci://$REGISTRY/charts"
      - name: Make the release, with the wheels and the chart
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/*.whl dist/*.tgz --verify-tag --notes "See CHANGELOG.md."
